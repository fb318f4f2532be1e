"""The two set-ups of the sidecar's page, with a real Triton."""

import re
import shlex

import numpy as np

from bench.servers import free_ports
from tests.support.manual import runs
from tests.support.models import write_models
from tests.support.shell import Shell, commands_in
from tests.support.sidecar import ECHO

VALUES = np.float32([1, 2])


@runs("docs/sidecar.md", text="--upstream=")
def test_stubd_in_front_forwards_to_the_model_that_triton_loaded(make_triton, tmp_path, text):
    first, second = commands_in(text)
    # The fixture gives Triton its ports, and a repository whose encoder stubd cannot run itself.
    flags = [word for word in shlex.split(first)[1:] if not re.search("-port=|-repository=", word)]
    triton = make_triton({"encoder": ECHO, "local": ECHO}, *flags).start()
    native = {"config.pbtxt": 'platform: "tensorrt_plan"', "1/model.plan": ""}
    write_models(tmp_path / "models", {"encoder": native, "local": ECHO})
    address = "127.0.0.1:" + re.search(r"--grpc-port=(\d+)", first)[1]
    with Shell(tmp_path) as shell:
        shell.run(second, {address: triton.address("grpc")})
        for name in "encoder", "local":
            assert shell.server.infer(name, IN=VALUES)["OUT"].tolist() == [1, 2]
    assert not triton.is_ready("local")


@runs("docs/sidecar.md", text="stubd shim models")
def test_triton_in_front_reaches_stubd_through_the_shims(make_triton, tmp_path, text):
    write_models(tmp_path / "models", {"m": ECHO})
    with Shell(tmp_path) as shell:
        shell.run(text, {"8100": free_ports(1)[0], "/srv/triton/models": "shims"})
        triton = make_triton(tmp_path / "shims").start()
        assert triton.infer("m", IN=VALUES)["OUT"].tolist() == [1, 2]
