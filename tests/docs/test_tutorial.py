"""Follows docs/tutorial.md from top to bottom, as its reader would."""

import re

from tests.support.manual import runs, runs_all, transcript
from tests.support.shell import Shell
from tests.support.waiting import wait_until

PAGE = "docs/tutorial.md"


def matches(printed, shown):
    """`...` stands for any text, and the widths of columns may differ."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return re.fullmatch(".*".join(parts), " ".join(printed.split()))


@runs_all(PAGE, "console")
@runs(PAGE, install="pip install", serve="stubd serve", test="def test_length")
@runs(PAGE, function="def predict", tensors="class TritonPythonModel", bug="import ctypes")
@runs(PAGE, config="max_batch_size", batching="instance_group")
def test_each_command_prints_what_the_tutorial_shows(
    tmp_path, text, install, serve, test, function, tensors, bug, config, batching
):
    folder = tmp_path / "tutorial/length"
    folder.mkdir(parents=True)
    (folder / "model.py").write_text(function)
    (tmp_path / "test_length.py").write_text(test)
    steps = transcript(text)

    def save(name, content):
        draft = folder / ".draft"
        draft.write_text(content)
        draft.rename(folder / name)

    def follow(count):
        for _ in range(count):
            command, shown = steps.pop(0)
            printed = shell.run(f"{command} 2>&1 || true")
            assert matches(printed, shown), f"{command}\n{printed}"

    def load(name, content):
        loads = shell.server.log.count("loaded 'length'")
        save(name, content)
        wait_until(lambda: shell.server.log.count("loaded 'length'") > loads, f"a load of {name}")

    with Shell(tmp_path) as shell:
        shell.run(install + serve)
        follow(1)
        save("config.pbtxt", config)
        shell.server.wait_for_log("POINT")  # the error of the load
        load("model.py", tensors)
        follow(2)
        load("config.pbtxt", config + batching)
        wait_until(lambda: matches(shell.run("stubd health || true"), steps[0][1]), "two instances")
        follow(2)
        load("model.py", tensors.replace("        return", bug + "        return"))
        follow(3)
        save("model.py", tensors)
        follow(1)
    assert not steps
