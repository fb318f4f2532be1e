"""Print the script that completes stubd's commands and flags.

example:
  eval "$(stubd completion bash)"     # in ~/.bashrc
  stubd completion zsh > ~/.zfunc/_stubd
  stubd completion fish > ~/.config/fish/completions/stubd.fish
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write it for")


def run(arguments: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["stubd"], shell=arguments.shell, use_defaults=False))
    return 0


def answer_shell(
    parser: argparse.ArgumentParser, commands: dict[str, argparse.ArgumentParser]
) -> None:
    """That script runs `stubd` at each Tab, with the line in variables. This answers and exits."""
    import argcomplete
    from argcomplete import completers

    files = completers.FilesCompleter()
    by_placeholder = {
        "BOOL": completers.ChoicesCompleter(["true", "false"]),
        "DIR": completers.DirectoriesCompleter(),
        "FILE": files,
        "ID|FILE": files,
        "PATH": files,
    }
    served = commands["serve"]._option_string_actions
    for flag, action in commands["check"]._option_string_actions.items():
        if flag in served:
            action.help = served[flag].help  # its --help leaves them out
    for command in commands.values():
        for action in command._actions:
            placeholder = str(action.metavar)
            if placeholder in by_placeholder:
                vars(action)["completer"] = by_placeholder[placeholder]
            elif "|" in placeholder:
                action.choices = placeholder.split("|")
    nothing = completers.ChoicesCompleter([])  # where it would offer files
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=nothing)
