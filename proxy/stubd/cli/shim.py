"""Write models for Triton that forward to `stubd serve`.

Each has the name and signature of a Python model in DIR. Ensembles and native models, such as ONNX
ones, are left to Triton. A model whose signature is not all in its config.pbtxt is loaded once, to
learn it.

example:
  stubd shim models --into /srv/triton/models --address 127.0.0.1:8100
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.cli.common import complain

if TYPE_CHECKING:
    from stubd.base.schemas import ModelConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("repository", type=Path, metavar="DIR", help="the models that stubd serves")
    add("--into", type=Path, required=True, metavar="DIR", help="Triton's model repository")
    add(
        "--address",
        default="127.0.0.1:8000",
        help="stubd's HTTP port as HOST:PORT, or the path of its --http-unix-socket "
        "(default: %(default)s)",
    )
    add("--use-ssl", action="store_true", help="use TLS. Each of the next three implies it")
    add("--root-cert", type=Path, metavar="PATH", help="the authority of stubd's certificate")
    add("--client-cert", type=Path, metavar="PATH", help="a certificate to show stubd, as PEM")
    add("--client-key", type=Path, metavar="PATH", help="that certificate's private key, as PEM")
    add(
        "--model",
        action="append",
        metavar="NAME",
        help="only this model, of any kind (may be repeated)",
    )
    add("--model-config-name", default="", metavar="TEXT", help="as for `stubd serve`")
    add("--backend-directory", type=Path, metavar="DIR", help="as for `stubd serve`")


def run(arguments: argparse.Namespace) -> int:
    from stubd.base.log import configure_log, printable
    from stubd.config.layout import list_models
    from stubd.shim.writing import check_replaceable, shim_files, write_shim
    from stubd.upstream.ownership import is_left_to_triton, steps_of

    parameters, flags = _connection(arguments)
    folders = list_models(arguments.repository.absolute())
    for name in arguments.model or ():
        if name not in folders:
            raise ServingError(f"{arguments.repository} has no model '{name}'")
    if arguments.into.resolve().is_relative_to(arguments.repository.resolve()):
        raise ServingError("--into must lie outside DIR, or stubd would serve the shims too")
    settings = Settings(
        model_repository=[arguments.repository],
        model_control_mode="explicit",
        model_config_name=arguments.model_config_name,
        backend_directory=arguments.backend_directory,
        allow_http=False,
        allow_grpc=False,
        allow_metrics=False,
        log_info=False,
        log_error=False,  # a failed load is reported below
    )
    configure_log(settings)
    steps = {name: steps_of(folder, settings) for name, folder in folders.items()}
    python = [
        name for name in folders if not (steps[name] or is_left_to_triton(folders[name], settings))
    ]
    chosen = list(dict.fromkeys(arguments.model or python))
    if not chosen:
        raise ServingError(f"{arguments.repository} has no Python models")
    status, served = 0, {*python, *chosen}
    for name in chosen:
        target = arguments.into / name
        try:
            check_replaceable(target)
            try:
                config, versions = _describe(folders[name], settings)
            except ServingError:
                served.remove(name)  # or it would keep the others from being served
                raise
            files = shim_files(config, versions, folders[name], parameters)
            arguments.into.mkdir(parents=True, exist_ok=True)
            write_shim(target, files)
            print(printable(f"wrote {target}"))
        except (ServingError, OSError) as error:
            complain("shim", f"no shim for '{name}': {error}")
            status = 1
    if not arguments.model:
        for name in sorted(folders.keys() - python):
            target = arguments.into / name
            advice = "" if target.exists() else f": copy {folders[name]} to {target}"
            print(printable(f"left '{name}' to Triton{advice}"))
    # A Python model may call any ensemble that stubd can run by itself.
    while more := {name for name in steps.keys() - served if steps[name] and steps[name] <= served}:
        served |= more
    if served != folders.keys():
        flags.append("--model-control-mode=explicit")
        flags += [f"--load-model={name}" for name in sorted(served)]
    print(printable(f"Shims forward to:\n  {_serve_command(arguments, flags)}"))
    return status


def _serve_command(arguments: argparse.Namespace, flags: list[str]) -> str:
    serve = ["stubd", "serve", str(arguments.repository), *flags]
    serve += ["--allow-grpc=false", "--metrics-port=0"]  # Triton has the usual ports
    for flag in "model_config_name", "backend_directory":
        if value := getattr(arguments, flag):
            serve.append(f"--{flag.replace('_', '-')}={value}")
    return shlex.join(serve)


def _connection(arguments: argparse.Namespace) -> tuple[dict[str, str], list[str]]:
    """Returns the parameters that tell a shim where stubd is, and stubd's flags to listen there."""
    from stubd.upstream.endpoint import split_address

    address = arguments.address
    tls = {
        f"STUBD_{flag.upper()}": str(path.absolute())
        for flag in ("root_cert", "client_cert", "client_key")
        if (path := getattr(arguments, flag))
    }
    if arguments.client_key and not arguments.client_cert:
        raise ServingError("--client-key needs --client-cert")
    if tls or arguments.use_ssl:
        tls["STUBD_USE_SSL"] = "true"
    if "/" in address and "://" not in address:
        if tls:
            raise ServingError("a Unix socket has no TLS: give --address as HOST:PORT")
        socket = str(Path(address).absolute())
        return {"STUBD_ADDRESS": socket}, [f"--http-unix-socket={socket}", "--http-port=0"]
    host, port = split_address(address, "--address")
    flags = [f"--http-address={host}", f"--http-port={port}"]
    if tls:
        flags += "--http-use-ssl=true", "--http-server-cert=PATH", "--http-server-key=PATH"
    if arguments.client_cert:
        flags += "--http-use-ssl-mutual=true", "--http-root-cert=PATH"
    return {"STUBD_ADDRESS": address} | tls, flags


def _describe(folder: Path, settings: Settings) -> tuple[ModelConfig, list[int]]:
    """Returns a model's config and versions. A load can take minutes, so it is the last resort."""
    import uvloop

    from stubd.config.backends import find_code, read_effective_config
    from stubd.config.checks import check_config
    from stubd.config.layout import select_versions

    config = read_effective_config(folder, settings.model_config_name)
    versions = select_versions(folder, config)
    sources = (find_code(config, each, settings).read_bytes() for each in versions.values())
    if (
        config.backend != "python"
        or not (config.input and config.output)
        or any(b"auto_complete_config" in source for source in sources)
    ):
        return uvloop.run(_load(folder.name, settings)), list(versions)
    check_config(config, folder, settings.model_config_name)
    return config, list(versions)


async def _load(name: str, settings: Settings) -> ModelConfig:
    from stubd.config.overrides import Override
    from stubd.server.runtime import Runtime

    runtime = Runtime(settings)
    try:
        await runtime.start()
        await runtime.repository.load(name, Override())
        return runtime.repository.find(name).config
    finally:
        await runtime.stop()
