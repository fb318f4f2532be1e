"""Loads a repository as a server would, then finds the faults after each load's first."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.checking.configs import fault_findings, gpu_findings, parameter_findings
from stubd.checking.ensembles import step_findings
from stubd.checking.findings import ConfigFile, Finding, finding_at
from stubd.checking.sources import served_files, source_findings
from stubd.crashes.describing import record_of
from stubd.crashes.stacks import culprit, is_model_code
from stubd.repository.entry import Entry
from stubd.server.runtime import Runtime
from stubd.stubs.crashes import Crash


async def examine(settings: Settings) -> tuple[list[str], list[Finding]]:
    """The names of the models that were tried, and all that is wrong with them."""
    for folder in settings.model_repository:
        if (folder / "config.pbtxt").exists() or any(folder.glob("[0-9]/model.py")):
            raise ServingError(f"{folder} is a model. Name the folder that holds it.")
    # A missing GPU is reported by itself, and should hide no other fault.
    trial = replace(settings, cpu_fallback=True, watch=False, debug=[], repository_poll_secs=0)
    if trial.model_control_mode in ("explicit", "on-demand"):
        trial.model_control_mode = "explicit"
        trial.load_model = trial.load_model or ["*"]
    runtime = Runtime(trial)
    crashes: list[Crash] = []
    runtime.supervisor.crashes.listeners.append(crashes.append)
    try:
        all_loaded = await runtime.repository.start()
        entries = [each for each in runtime.repository.entries if each.models or each.error]
        names = [entry.name for entry in entries]
        missing = [name for name in settings.load_model if name not in ("*", *names)]
        if missing and not all_loaded:
            raise ServingError(f"--load-model names '{missing[0]}', but there is no such model")
        if not entries and not settings.upstream:
            raise ServingError("there is no model to check. `stubd new NAME` writes one.")
        findings = [
            finding
            for entry in entries
            for finding in await _findings_of(entry, runtime, settings, crashes)
        ]
    finally:
        await runtime.stop()
    findings += [_crash_finding(crash) for crash in crashes]  # those in `finalize` too
    return names, sorted(set(findings), key=lambda each: (each.file, each.line or 0, each.message))


async def _findings_of(
    entry: Entry, runtime: Runtime, settings: Settings, crashes: list[Crash]
) -> list[Finding]:
    assert entry.folder is not None
    supervisor = runtime.supervisor
    file = ConfigFile(entry.folder, settings.model_config_name, supervisor.gpu_count)
    served = served_files(file)
    findings = [] if supervisor.gpu_count else list(gpu_findings(file, settings))
    findings += parameter_findings(file, chain(*served.values()))
    if (failure := entry.failure) is not None:
        findings += fault_findings(file, chain(*served.values()), settings)
        has_steps = entry.lacks_steps and file.config is not None
        of_steps = list(step_findings(file, entry, runtime.repository)) if has_steps else []
        findings += of_steps
        # A crash has a finding of its own, and so has a step that is missing or did not load.
        is_crash = any(crash.id in failure.message for crash in crashes)
        if not is_crash and (failure.field or not of_steps):
            findings += map(file.place, [failure, *failure.others])
    # Where the load and the reader stop at the same line, the load has the better advice.
    taken = {(each.file, each.line) for each in findings}
    return findings + [
        each
        for each in await source_findings(file, served, supervisor, failure)
        if each.severity == "warning" or (each.file, each.line) not in taken
    ]


def _crash_finding(crash: Crash) -> Finding:
    """A finding at the innermost line of the model's own code, in the thread that died."""
    folder, threads = crash.model.folder, record_of(crash)["threads"]
    frame = culprit(threads[0], str(folder)) if threads else None
    message = f"while {crash.phase}, its stub {crash.cause.text}"
    if frame is None or not is_model_code(frame, str(folder)):
        return finding_at(folder, folder, None, message)
    return finding_at(folder, Path(frame["file"]), frame["line"], message)
