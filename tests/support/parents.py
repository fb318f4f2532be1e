"""Starting a server from a parent process that has changed what the server inherits."""

import sys
import textwrap

from tests.support import server

_PRELUDE = '''
import ctypes, errno, os, platform, resource, signal, struct, sys


def refuse(call, error):
    """Has a seccomp filter fail one system call, as a sandbox that lacks it would."""
    fallocate = {"x86_64": 285, "aarch64": 47}[platform.machine()]
    number = {"fallocate": fallocate, "pidfd_open": 434}[call]
    fail, allow = (6, 0, 0, 0x50000 | error), (6, 0, 0, 0x7FFF0000)
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), fail, allow]  # load the number, and compare
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

'''
_EXEC = "\nos.execv(sys.argv[1], sys.argv[1:])"


def command_after(code):
    """The `stubd` command, run by a parent that runs `code` first."""
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code) + _EXEC, *server.STUBD]


def start_servers_after(monkeypatch, code):
    monkeypatch.setattr(server, "STUBD", command_after(code))


def limit(name, value):
    return f"resource.setrlimit(resource.RLIMIT_{name}, ({value}, {value}))"
