"""Runs the walk in docs/debugging.md: its commands, against the output that it shows."""

import re
import shlex
import shutil

import requests

from tests.support.commands import ROOT, crash_id, stubd
from tests.support.manual import runs_all

# What differs from run to run: ids, pids, times, sizes and addresses.
VARIES = re.compile(r"\b(0x[0-9a-f]+|[0-9a-f]{8}|\d{3,}|\d+s|\d+ MiB)\b")


def steps(text):
    for step in re.split(r"(?m)^\$ ", text.replace("\\\n", ""))[1:]:
        command, _, shown = step.partition("\n")
        yield shlex.split(command), shown


def essence(text):
    return [" ".join(VARIES.sub("_", line).split()) for line in text.splitlines()]


@runs_all("docs/debugging.md", "console")
def test_the_walk_leads_from_the_failed_request_to_the_line(serve, tmp_path, monkeypatch, text):
    shutil.copytree(ROOT / "models/crash", tmp_path / "models/crash")
    server = serve(tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    ids, ran = {}, []
    for words, shown in steps(text):
        if words[0] == "curl":
            url = server.url(words[1].removeprefix("localhost:8000"))
            output = requests.post(url, words[3], timeout=60).text
            if "(crash " in shown:
                ids[crash_id(shown)] = crash_id(output)
        elif words[0] == "sed":
            _, old, new, _ = words[2].split("/")
            path = tmp_path / words[3]
            path.write_text(path.read_text().replace(old, new))
            output = ""
        else:
            typed = "".join(re.findall(r"(?m)^\(Pdb\) (.*\n)", shown))
            result = stubd(server, *(ids.get(word, word) for word in words[1:]), typed=typed)
            output = (result.stdout + result.stderr).replace("(Pdb) ", "")
            ran.append(words[1])
        lines = iter(essence(output))
        for line in essence(shown):
            if line and line != "..." and not line.startswith("(Pdb)"):
                assert line in lines, f"{shlex.join(words)} did not print {line!r}:\n{output}"
    assert {"crashes", "replay", "restart"} <= set(ran)
