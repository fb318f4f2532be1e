"""What a model's Python files show when they are read in the model's own Python."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd.checking.config_file import ConfigFile
from stubd.checking.findings import Finding, Severity, finding_at, finding_in
from stubd.config.backends import find_code
from stubd.config.fingerprint import fingerprint
from stubd.config.layout import select_versions, version_folders
from stubd.environments.programs import run
from stubd.stubs.supervisor import Supervisor

_READER = Path(__file__).with_name("source_reader.py")


def served_files(file: ConfigFile) -> dict[Path, list[Path]]:
    """By version folder, the .py files of each version that the config serves."""
    folder = file.folder
    # A fingerprint leaves out an environment that is kept in the folder.
    files = sorted(folder / path for path in fingerprint(folder) if path.endswith(".py"))
    try:
        served = select_versions(folder, file.config or config_pb.ModelConfig())
    except ServingError:
        return {folder: files}
    versions = set(version_folders(folder).values())
    return {
        version: [each for each in files if (versions - {version}).isdisjoint(each.parents)]
        for version in served.values()
    }


async def source_findings(
    file: ConfigFile, served: dict[Path, list[Path]], supervisor: Supervisor, load_error: str | None
) -> list[Finding]:
    if file.config is None and "EXECUTION_ENV_PATH" in file.text:
        return []  # there is no telling which Python
    config = file.config or config_pb.ModelConfig(name=file.folder.name)
    findings = []
    for version, files in served.items():
        try:
            if files:
                findings += await _read(config, file.folder, version, files, supervisor, load_error)
        except ServingError as error:
            if error.message.partition("\n")[0] not in (load_error or ""):
                finding = file.place(error.message)
                findings.append(finding if load_error else replace(finding, severity="warning"))
    return findings


async def _read(
    config: ModelConfig,
    folder: Path,
    version: Path,
    files: list[Path],
    supervisor: Supervisor,
    load_error: str | None,
) -> list[Finding]:
    code = version / "model.py" if version / "model.py" in files else Path(os.devnull)
    with suppress(ServingError):  # the load has said so
        code = find_code(config, version, supervisor.settings)
    environment = await supervisor.environments.prepare(config, folder, version, code)
    task = {
        "files": files,
        "code": code,
        "failed_at": _line_reached(folder, code, load_error) if load_error else None,
        "path": list(filter(None, [environment.packages, version, folder, code.parent])),
    }
    with tempfile.NamedTemporaryFile("w") as written:  # an argument holds only 128 KiB
        json.dump(task, written, default=str)
        written.flush()
        *_, remarks = await run(
            [environment.python, _READER, written.name],
            f"cannot read the Python files of model '{folder.name}'",
            variables=environment.variables,
        )
    findings = []
    for path, (line, message, is_fatal) in json.loads(remarks):
        # Of a model that loads, this file is not imported, or not yet.
        severity: Severity = "error" if is_fatal and load_error else "warning"
        findings.append(finding_at(folder, Path(path), line, message, severity))
    return findings


def _line_reached(folder: Path, code: Path, load_error: str) -> int:
    """The imports above it have worked, by whatever means."""
    failure = finding_in(folder, load_error, folder)
    return (failure.line or 0) if os.path.abspath(failure.file) == os.path.abspath(code) else 0
