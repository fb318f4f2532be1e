import argparse
import dataclasses
import re

from stubd.base.settings import Settings
from stubd.cli.serve_flags import add_serve_flags
from stubd.cli.variables import variable_for
from tests.support.manual import ROOT, runs


def flag_rows():
    """The rows that docs/configuration.md should have, by heading."""
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    sections = {}
    for group in parser._action_groups[2:]:
        for action in group._group_actions:
            flag, form = action.option_strings[0], action.metavar.replace("|", "\\|")
            meaning, default = re.fullmatch(r"(.*?)(?: \(default: (.*)\))?", action.help).groups("")
            variable = variable_for(flag[2:].replace("-", "_"))
            meaning = meaning.replace("*", "`*`")
            row = f"| `{flag}={form}` | {default} | `{variable}` | {meaning} |"
            sections.setdefault(group.title, []).append(row)
    return sections


def test_the_configuration_page_has_every_flag_as_it_is():
    page = (ROOT / "docs/configuration.md").read_text()
    listed = re.findall(r"(?m)^\| `--.*", page)
    expected = [row for rows in flag_rows().values() for row in rows]
    assert len(expected) == len(dataclasses.fields(Settings))
    assert listed == expected, "\n".join(["Missing:", *(set(expected) - set(listed))])


def test_the_configuration_page_has_every_config_parameter_that_the_server_reads():
    page = (ROOT / "docs/configuration.md").read_text()
    source = "".join(path.read_text() for path in (ROOT / "proxy").rglob("*.py"))
    read = re.findall(r'(?:number\(|config\.parameters(?:\[|\.get\())"([A-Z_]+)"', source)
    assert {"MAX_REQUESTS", "EXECUTION_ENV_PATH"} <= set(read)
    assert not [key for key in read if f"\n| `{key}` |" not in page]


@runs("docs/configuration.md", text="STUBD_MODEL_REPOSITORY=")
def test_variables_alone_start_a_server(shell, text):
    shell.run("mkdir 'more models' && mv models/echo 'more models'")
    shell.run(text, {"/models '/more": "models 'more", "0.0.0.0": "127.0.0.2"})
    assert shell.server.address("http").startswith("127.0.0.2:")
    assert shell.server.is_ready("add_sub") and shell.server.is_ready("echo")
