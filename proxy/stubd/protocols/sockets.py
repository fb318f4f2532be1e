"""Listening sockets: binding them, and giving one up without failing a client."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A peer that has vanished is noticed in two minutes. The kernel's default is over two hours.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
_HANDSHAKE_SECONDS = 0.25  # a round trip to another continent
_MIGRATION = Path("/proc/sys/net/ipv4/tcp_migrate_req")
_SO_ATTACH_FILTER = 26
_INSTRUCTION = struct.Struct("HBBI")  # of classic BPF: code, jump if true, jump if false, operand
_DROP_SYN = [
    (0x30, 0, 0, 13),  # load the flags of the TCP header
    (0x45, 0, 1, 0x02),  # if SYN is among them,
    (0x06, 0, 0, 0),  # drop the packet;
    (0x06, 0, 0, 0xFFFFFFFF),  # otherwise keep all of it
]


def bind_port(host: str, port: int, *, shared: bool) -> socket.socket:
    """Binds a socket without listening, so the kernel sends it no client yet."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # connections inherit these
        for option, value in _KEEPALIVE.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def listen_at_path(path: Path, *, take_over: bool) -> socket.socket:
    """Listens on a Unix socket. `take_over` replaces another server's in one atomic step."""
    name = path.with_name(f"{path.name}~") if take_over and path.is_socket() else path
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
            try:
                probe.connect(str(name))
            except ConnectionRefusedError:
                if name.is_socket():
                    name.unlink()  # left by a server that was killed
        os.fchmod(listener.fileno(), 0o660)  # the file takes this mode, less the umask
        listener.bind(str(name))
        listener.listen()
        name.replace(path)
    except OSError:
        listener.close()
        raise
    return listener


def stop_handshakes(listener: socket.socket) -> float:
    """Readies a shared port's socket for closing. Gives the seconds to wait before that.

    Closing resets the connections that the socket has not handed over, unless the kernel is set to
    move them to another socket. So the socket ignores new SYNs while the handshakes under way end.
    A client whose SYN was ignored sends it again after a second, and reaches another server.
    """
    with suppress(OSError):
        if _MIGRATION.read_text().strip() == "1":
            return 0
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in _DROP_SYN))
    program = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(code))
    try:
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    except OSError:
        return 0  # a sandbox that has no filters
    return 0 if is_local else _HANDSHAKE_SECONDS


def waiting_clients(listener: socket.socket, most: int) -> Iterator[socket.socket]:
    """Accepts the connections that the kernel has queued."""
    listener.setblocking(False)
    with suppress(OSError):
        for _ in range(most):
            with suppress(ConnectionAbortedError):
                yield listener.accept()[0]
