import argparse
import dataclasses
import re

from stubd.base.settings import Settings
from stubd.cli.serve_flags import add_serve_flags
from tests.support.manual import PAGES, ROOT, runs


def test_help_explains_every_flag():
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    actions = [each for group in parser._action_groups[2:] for each in group._group_actions]
    assert len(actions) == len(dataclasses.fields(Settings))
    assert all(each.help and each.option_strings[0] in parser.format_help() for each in actions)


def test_every_flag_that_the_manual_names_exists():
    fields = {"--" + each.name.replace("_", "-") for each in dataclasses.fields(Settings)}
    programs = [
        each
        for name in ("proxy", "bench", "chaos", "examples")
        for each in (ROOT / name).rglob("*.py")
    ]
    source = "".join(path.read_text() for path in programs)
    text = "".join((ROOT / page).read_text() for page in PAGES)
    named = set(re.findall(r"`(--[a-z][a-z0-9-]+)", text))
    assert len(named) > 50
    assert not named - fields - set(re.findall(r'"(--[a-z0-9-]+)"', source))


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
