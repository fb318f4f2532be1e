"""Print the script that completes stubd's commands and flags.

example:
  eval "$(stubd completion bash)"     # in ~/.bashrc
  stubd completion zsh > ~/.zfunc/_stubd
  stubd completion fish > ~/.config/fish/completions/stubd.fish
"""

from __future__ import annotations

import argparse

import argcomplete
from argcomplete import completers
from argcomplete.shell_integration import shellcode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write it for")


def run(arguments: argparse.Namespace) -> int:
    print(shellcode(["stubd"], shell=arguments.shell, use_defaults=False))
    return 0


def answer_shell(
    parser: argparse.ArgumentParser, commands: dict[str, argparse.ArgumentParser]
) -> None:
    """Prints the completions and exits. The shell's script runs `stubd` for them at each Tab."""
    files = completers.FilesCompleter()
    by_placeholder = {
        "BOOL": completers.ChoicesCompleter(["true", "false"]),
        "DIR": completers.DirectoriesCompleter(),
        "FILE": files,
        "ID|FILE": files,
        "PATH": files,
    }
    for command in commands.values():
        for action in command._actions:
            placeholder = str(action.metavar)
            if placeholder in by_placeholder:
                vars(action)["completer"] = by_placeholder[placeholder]
            elif "|" in placeholder:
                action.choices = placeholder.split("|")
    nothing = completers.ChoicesCompleter([])  # where it would offer files
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=nothing)
