import re

from tests.support.manual import runs_all, transcript


def untimed(text):
    return re.sub(r" +\d+\.\d{3}\b", " TIME", re.sub(r"\d+ models", "N models", text))


@runs_all("docs/cli.md", "console")
def test_the_commands_print_what_the_page_shows(shell, text):
    shell.run("stubd serve models --watch")
    for command, shown in transcript(text):
        printed = shell.run(command)
        if command.startswith("stubd new "):
            shell.server.wait_for_log(f"loaded '{command.split()[2]}'")
        else:
            assert untimed(printed) == untimed(shown)
