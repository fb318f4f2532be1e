"""The API in a real IPython kernel, whose cells run inside an event loop."""

import json
import shutil

import pytest

from tests.support.embedded import WAITER, Scratch, run_program
from tests.support.installs import ROOT, install_stubd
from tests.support.models import write_models

CELLS = [
    "import stubd\nserver = stubd.Server('models')",
    "server.infer('echo', {'X': [1, 2]})['X'].tolist()",
    "(await server.infer_async('echo', {'X': 3}))['X'].item()",
    "[each['NUMBER'].item() async for each in server.stream('countdown', {'START': 2})]",
    "server.infer('waiter', {'IN': 'never'})",
    "server.infer('echo', {'X': 4})['X'].item()",
]
NOTEBOOK = f"""
    import json, os, time
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client, shown = manager.client(), []
    client.start_channels()
    client.wait_for_ready(60)
    for cell in {CELLS!r}:
        sent = client.execute(cell, stop_on_error=False)
        if "never" in cell:
            while not os.path.exists("at-never"):
                time.sleep(0.01)
            manager.interrupt_kernel()
        while True:
            message = client.get_iopub_msg(timeout=60)
            kind, content = message["msg_type"], message["content"]
            if kind == "execute_result":
                shown.append(content["data"]["text/plain"])
            elif kind == "error":
                shown.append(content["ename"])
            elif content.get("execution_state") == "idle":
                if message["parent_header"].get("msg_id") == sent:
                    break
    manager.shutdown_kernel()
    print(json.dumps(shown))
"""


@pytest.mark.timeout(300)
def test_a_notebook_can_call_await_stream_and_interrupt(tmp_path, monkeypatch):
    python = install_stubd(tmp_path / "venv", "ipykernel")
    write_models(tmp_path / "models", {"waiter": WAITER})
    for name in "echo", "countdown":
        shutil.copytree(ROOT / "models" / name, tmp_path / "models" / name)
    monkeypatch.setenv("HOME", str(tmp_path))  # no kernels or profiles of the user's
    shown = json.loads(run_program(tmp_path, NOTEBOOK, python).stdout)
    assert shown == ["[1, 2]", "3", "[2, 1]", "KeyboardInterrupt", "4"]
    assert Scratch(tmp_path).marks("cancelled-never")
