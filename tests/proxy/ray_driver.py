"""Drives a two-node Ray cluster and prints what it saw, for test_ray.py to judge."""

import io
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import psutil
import ray
import requests
from ray import serve
from ray.cluster_utils import Cluster

import stubd

CALLERS = 4
port, report = int(sys.argv[1]), Path(sys.argv[2])
seen = {}


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"waited for {what}"
        time.sleep(0.05)


def refusal(response):
    try:
        response.result()
    except stubd.ServingError as error:
        return str(error)


def post(path, body):
    reply = requests.post(f"http://127.0.0.1:{port}/{path}", data=body, timeout=60)
    return reply.status_code, reply.json()


def run_the_manuals_commands(address):
    commands = Path("commands").read_text().replace("serve run", "serve run --non-blocking")
    env = os.environ | {"RAY_ADDRESS": address}
    printed = subprocess.check_output(["bash", "-ec", commands], env=env, text=True)
    seen["commands"] = printed.splitlines()[-1]


def run_the_manuals_program():
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path("program")
    seen["program"] = printed.getvalue()


def try_each_call(handle):
    array = np.arange(1 << 18)
    result = handle.infer.remote("mirror", {"X": array}).result()
    seen["array"] = [type(result).__name__, result.version, bool((result["X"] == array).all())]
    stream = handle.options(stream=True).stream.remote("countdown", {"START": 3})
    seen["stream"] = [each["NUMBER"].item() for each in stream]
    seen["unknown"] = refusal(handle.infer.remote("nothing", {}))
    seen["sequences"] = [
        refusal(handle.infer.remote("mirror", {"X": 1}, **options))
        for options in ({"sequence_id": 1}, {"parameters": {"sequence_id": "a"}})
    ]
    seen["http"] = post("mirror", json.dumps({"inputs": {"X": [[1, 2]], "T": ["é"], "S": "a"}}))
    seen["http_errors"] = [
        post("nothing", '{"inputs": {}}')[0],
        *(post("mirror", body)[0] for body in ("{", "[]", '{"inputs": 1}', '{"input": {}}')),
    ]


def kill_a_replica_under_load(handle):
    answers, failures, wrong, replicas, done = [], [], [], {}, threading.Event()

    def call(number):
        while not done.is_set():
            number += CALLERS
            try:
                result = handle.infer.remote("whoami", {"IN": number}).result(timeout_s=60)
            except Exception as error:
                failures.append(type(error).__name__)
                continue
            if result["OUT"] != number:
                wrong.append(number)
            replicas[result["REPLICA"].item()] = result["STUB"].item(), result["NODE"].item()
            answers.append(number)

    callers = [threading.Thread(target=call, args=(each,)) for each in range(CALLERS)]
    for caller in callers:
        caller.start()
    try:
        wait_until(lambda: len(replicas) == 2 and len(answers) > 100, "both replicas to answer")
        seen["nodes"] = len({node for _, node in replicas.values()})
        seen["failures_before"] = list(failures)
        victim, (stub, _) = next(iter(replicas.items()))
        orphan = psutil.Process(stub)
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: len(replicas) == 3, "a new replica to answer")
        failed, answered = len(failures), len(answers)
        wait_until(lambda: len(answers) > answered + 100, "more answers")
        seen["failures_after"] = failures[failed:]
        seen["stub_outlived_replica"] = orphan.is_running() and orphan.status() != "zombie"
    finally:
        done.set()
        for caller in callers:
            caller.join()
    seen.update(callers=CALLERS, failures=failures, wrong=wrong, answers=len(answers))


with tempfile.TemporaryDirectory(prefix="ray") as short_enough_for_sockets:
    os.environ["RAY_TMPDIR"] = short_enough_for_sockets
    cluster = Cluster()
    try:
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
        node["dashboard_agent_listen_port"] = 0
        cluster.add_node(**node, include_dashboard=False)
        cluster.add_node(**node)
        ray.init(address=cluster.address, log_to_driver=False)
        serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
        run_the_manuals_commands(cluster.address)
        deployed = serve.get_app_handle("default")
        try_each_call(deployed)
        kill_a_replica_under_load(deployed)
        serve.delete("default")
        run_the_manuals_program()
        serve.shutdown()
    finally:
        ray.shutdown()
        cluster.shutdown()
report.write_text(json.dumps(seen))
