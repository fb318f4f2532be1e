"""Finds faults in a model's Python files, by running source_reader.py in the model's Python."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from stubd.base.errors import FileError, ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd.checking.findings import ConfigFile, Finding, Severity, finding_at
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
    file: ConfigFile,
    served: dict[Path, list[Path]],
    supervisor: Supervisor,
    failure: ServingError | None,
) -> list[Finding]:
    if file.config is None and "EXECUTION_ENV_PATH" in file.text:
        return []  # there is no telling which Python
    config = file.config or config_pb.ModelConfig(name=file.folder.name)
    findings = []
    for version, files in served.items():
        try:
            if files:
                findings += await _read(config, file.folder, version, files, supervisor, failure)
        except ServingError as error:
            if failure is None:
                findings.append(file.place(error, "warning"))
            elif error.message.partition("\n")[0] not in failure.message:
                findings.append(file.place(error))
    return findings


async def _read(
    config: ModelConfig,
    folder: Path,
    version: Path,
    files: list[Path],
    supervisor: Supervisor,
    failure: ServingError | None,
) -> list[Finding]:
    code = version / "model.py" if version / "model.py" in files else Path(os.devnull)
    with suppress(ServingError):  # the load has said so
        code = find_code(config, version, supervisor.settings)
    environment = await supervisor.environments.prepare(config, folder, version, code)
    # The imports above the line at which the load failed have worked, by whatever means.
    failed_at = None if failure is None else 0
    if isinstance(failure, FileError) and folder.parent / failure.file == code:
        failed_at = failure.line
    task = {
        "files": files,
        "code": code,
        "failed_at": failed_at,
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
        # If the model loaded, it has not imported the faulty file, or not yet.
        severity: Severity = "error" if is_fatal and failure else "warning"
        findings.append(finding_at(folder, Path(path), line, message, severity))
    return findings
