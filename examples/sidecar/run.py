"""Starts Triton and stubd, sends a request through both in each direction, and stops them."""

import argparse
import json
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).parent
STUBD = [sys.executable, "-m", "stubd"]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="Mississippi mud pie is rich")
    parser.add_argument("--tritonserver", help="its path (default: install it from NVIDIA's wheel)")
    args = parser.parse_args()
    install = [HERE / "../../bench/install-peers", "tritonserver"]
    tritonserver = args.tritonserver or subprocess.check_output(install, text=True).strip()
    stubd_http, triton_http, triton_grpc = free_ports(3)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        triton_models = shutil.copytree(HERE / "triton_models", scratch / "models")
        shim = [*STUBD, "shim", HERE / "stubd_models", "--into", triton_models]
        shim += ["--model=count_letters", f"--address=127.0.0.1:{stubd_http}"]
        subprocess.run(shown(shim), check=True, stdout=subprocess.DEVNULL)

        triton = [tritonserver, f"--model-repository={triton_models}", "--allow-metrics=false"]
        triton += ["--http-address=127.0.0.1", f"--http-port={triton_http}"]
        triton += ["--grpc-address=127.0.0.1", f"--grpc-port={triton_grpc}"]
        stack.enter_context(running(triton, triton_http, scratch / "triton.log"))

        stubd = [*STUBD, "serve", HERE / "stubd_models", f"--upstream=127.0.0.1:{triton_grpc}"]
        stubd += [f"--http-port={stubd_http}", "--allow-grpc=false", "--allow-metrics=false"]
        stack.enter_context(running(stubd, stubd_http, scratch / "log"))

        (letter,) = infer(stubd_http, "pipeline", args.text)
        print(f"stubd in front:  the commonest letter is {letter!r}")
        counts = infer(triton_http, "count_letters", args.text)
        print(f"Triton in front: there are {sum(counts):.0f} letters")


def infer(port, model, text):
    inputs = [{"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": [text]}]
    body = json.dumps({"inputs": inputs}).encode()
    with HTTP.open(f"http://127.0.0.1:{port}/v2/models/{model}/infer", body) as response:
        return json.load(response)["outputs"][0]["data"]


@contextmanager
def running(command, port, log):
    with log.open("wb") as output:
        process = subprocess.Popen(shown(command), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not is_ready(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"It did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait()


def is_ready(port):
    with suppress(OSError), HTTP.open(f"http://127.0.0.1:{port}/v2/health/ready"):
        return True
    return False


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def shown(command):
    print("+", shlex.join(map(str, command)), flush=True)
    return command


if __name__ == "__main__":
    main()
