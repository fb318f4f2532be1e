"""GPUs are found through a stand-in for the driver, with no /dev/nvidia0, as under WSL2."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.models import model, write_models
from tests.support.scraping import samples
from tests.support.waiting import wait_until

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int is_initialized;
int cuInit(unsigned flags) {
    is_initialized = 1;
    if (atoi(getenv("CU_STATUS")) < 0) abort();
    return atoi(getenv("CU_STATUS"));
}
int cuDeviceGetCount(int *count) {
    *count = 2;
    return is_initialized ? 0 : 3;
}
int cuDeviceGet(int *device, int number) {
    *device = number;
    return 0;
}
int cuDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:%02X:00.0", device);
    return 0;
}
"""
EMBEDS = """
import ctypes, sys, stubd
with stubd.Server(sys.argv[1]):
    print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "is_initialized").value)
"""
PLACED = """
class TritonPythonModel:
    def initialize(self, args):
        mark("placed", args["model_instance_kind"] + args["model_instance_device_id"])
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The variables under which the stand-in is found."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CU_STATUS": "0"}


@pytest.fixture(scope="module")
def server(serve_for_module, driver):
    return serve_for_module({"m": model(PLACED)}, env=driver)


def test_kind_auto_uses_every_gpu_that_the_driver_has(server):
    assert sorted(server.marks("placed")) == ["GPU0", "GPU1"]


def test_a_missing_management_library_is_logged_and_costs_only_its_metrics(server):
    wait_until(lambda: "there are no nv_gpu_ metrics" in server.log, "the warning")
    assert not samples(server, "nv_gpu_utilization")


def test_the_instances_of_one_group_on_two_gpus_differ_in_a_label(server):
    labels = [each.labels for each in samples(server, "stubd_stub_up")]
    assert [(each["model_instance"], each["gpu"]) for each in labels] == [("m_0", g) for g in "01"]


@pytest.mark.parametrize(("status", "warns"), [(100, False), (803, True), (-1, True)])
def test_a_driver_without_devices_means_the_cpu_and_a_broken_one_is_logged(
    serve, driver, status, warns
):
    server = serve({"m": model(PLACED)}, env=driver | {"CU_STATUS": str(status)})
    assert server.marks("placed") == ["CPU0"]
    assert ("the CUDA driver" in server.log) == warns


def test_cuda_is_not_initialized_in_a_program_that_embeds_the_server(driver, tmp_path):
    write_models(tmp_path / "models", {"m": model(PLACED)})
    env = os.environ | driver | {"TEST_SCRATCH": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", EMBEDS, tmp_path / "models"]
    assert subprocess.check_output(command, env=env) == b"0\n"
    assert "GPU1" in (tmp_path / "placed").read_text()
