import os
import re
import signal
import subprocess

from tests.support.manual import runs, runs_all
from tests.support.shell import commands_in
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


def untimed(text):
    return re.sub(r" +\d+\.\d{3}\b", " TIME", re.sub(r"\d+ models", "N models", text))


@runs_all("docs/cli.md", "console")
def test_the_commands_print_what_the_page_shows(shell, text):
    shell.run("stubd serve models --watch")
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
        printed = shell.run(command)
        if command.startswith("stubd new "):
            shell.server.wait_for_log(f"loaded '{command.split()[2]}'")
        else:
            assert untimed(printed) == untimed(shown)


@runs("docs/cli.md", text="py-spy top")
def test_py_spy_attaches_by_a_stubs_title(shell, text):
    top, _ = commands_in(text)
    shell.run("stubd serve models")
    among_ours = top.replace("pgrep", f"pgrep --parent {shell.server.pid}")
    with Terminal("bash", "-c", among_ours, env=os.environ | shell.env) as terminal:
        terminal.wait_for("Total Samples")


@runs("docs/cli.md", text="py-spy record")
def test_py_spy_records_a_server_with_its_stubs(shell, text):
    _, record = commands_in(text)
    shell.run("mkdir slow && mv models/echo slow && rm -r models && mv slow models")
    with (shell.folder / "models/echo/model.py").open("a") as model:
        model.write("sum(number for number in range(3_000_000))\n")
    log = shell.folder / "log"
    env = os.environ | shell.env | {"XDG_STATE_HOME": str(shell.folder)}
    command = ["bash", "-c", f"exec {record} >{log} 2>&1"]
    with subprocess.Popen(command, cwd=shell.folder, env=env, start_new_session=True) as spy:
        try:
            started = wait_until(
                lambda: log.exists() and re.search(r" (\d+) loaded 'echo'", log.read_text()),
                "the model to load",
            )
            os.kill(int(started[1]), signal.SIGTERM)
            spy.wait(60)
        finally:
            if spy.poll() is None:
                os.killpg(spy.pid, signal.SIGKILL)
    assert "model.py" in (shell.folder / "profile.svg").read_text()
