"""Which server runs a case's models: one alone, or stubd and Triton together."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from bench import tools
from bench.other_servers import serve_other
from bench.repository import Model
from bench.servers import HOST, SERVERS, Server, scratch_folder, serve

# From the name of the server whose turn it is, the models, and whether clients share memory.
Layout = Callable[[str, Sequence[Model], bool], AbstractContextManager[Server]]


def alone(name: str, models: Sequence[Model], client_shm: bool) -> AbstractContextManager[Server]:
    if name == "one_process":
        return serve("stubd", models, client_shm, ["--front-ends=0"])
    return serve(name, models, client_shm) if name in SERVERS else serve_other(name)


def two_front_ends(
    name: str, models: Sequence[Model], client_shm: bool
) -> AbstractContextManager[Server]:
    return serve(name, models, client_shm, ["--front-ends=2"])


def stubd_in_front(
    name: str, models: Sequence[Model], client_shm: bool
) -> AbstractContextManager[Server]:
    return _with_upstream([], models, client_shm, shm=True)


def callees_in_triton(*, shm: bool) -> Layout:
    """stubd runs the first model, and Triton those that it calls."""
    return lambda _, models, client_shm: _with_upstream(models[:1], models[1:], client_shm, shm=shm)


@contextmanager
def _with_upstream(
    local: Sequence[Model], remote: Sequence[Model], client_shm: bool, *, shm: bool
) -> Iterator[Server]:
    with serve("triton", remote) as triton:
        flags = f"--upstream={HOST}:{triton.grpc_port}", f"--upstream-shm={shm}"
        with serve("stubd", local, client_shm, flags) as stubd:
            stubd.behind = triton
            yield stubd


@contextmanager
def triton_in_front(name: str, models: Sequence[Model], client_shm: bool) -> Iterator[Server]:
    with scratch_folder() as folder:
        socket = folder / "stubd.sock"
        with serve("stubd", models, flags=[f"--http-unix-socket={socket}"]) as stubd:

            def write_shims(repository: Path) -> None:
                flags = f"--into={repository}", f"--address={socket}"
                command = [tools.stubd(), "shim", str(stubd.folder / "models"), *flags]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

            with serve("triton", [], client_shm, add_models=write_shims) as triton:
                triton.behind = stubd
                yield triton
