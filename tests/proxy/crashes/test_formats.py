import io
import json
import shutil
from pathlib import Path

import pytest

from stubd.base.errors import ServingError
from stubd.crashes import records
from stubd.crashes import saved_batches as batches
from tests.support.commands import ROOT, run_stubd

SAMPLES = Path(__file__).parent / "samples"
RECORD, BATCH = SAMPLES / "record-v1.json", SAMPLES / "batch-v1.batch"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    records.crash_folder().mkdir(parents=True)
    return records.crash_folder()


def test_a_record_of_version_1_is_read(folder):
    shutil.copy(RECORD, folder / "1-a-b.json")
    report = run_stubd("crashes", "last").stdout
    assert "crash/1/model.py:18 in misbehave\n      ctypes.string_at(0)" in report
    assert "id 'r1': HOW BYTES [1]" in report


def test_a_batch_of_version_1_is_replayed():
    result = run_stubd("replay", BATCH, "--model-repository", ROOT / "models")
    assert "asked for 'segfault'" in result.stdout and "SIGSEGV" in result.stdout
    assert result.returncode == 1


def test_a_batch_whose_model_is_elsewhere_names_the_flag():
    result = run_stubd("replay", BATCH)
    assert result.returncode == 2 and "--model-repository" in result.stderr


def test_a_newer_or_damaged_record_is_named_and_hides_no_other(folder):
    record = json.loads(RECORD.read_text())
    shutil.copy(RECORD, folder / "1-a-good.json")
    (folder / "2-a-newer.json").write_text(json.dumps(record | {"format_version": 2}))
    (folder / "3-a-short.json").write_text(RECORD.read_text()[:100])
    (folder / "4-a-odd.json").write_text(json.dumps(record | {"time": "noon"}))
    result = run_stubd("crashes", "--json")
    assert [each["id"] for each in json.loads(result.stdout)] == [record["id"]]
    newer, short, odd = result.stderr.splitlines()
    assert "2-a-newer.json is a stubd crash record of version 2" in newer and "Upgrade" in newer
    assert "3-a-short.json" in short and "4-a-odd.json is damaged" in odd


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "Upgrade"),
        (lambda data: data[:-1], "cut short, in input 'HOW'"),
        (lambda data: data.replace(b'"setup"', b'"other"'), "damaged"),
        (lambda data: b"", "is not a stubd batch"),
        (lambda data: b"\xff\x00[1]", "is not a stubd batch"),
    ],
)
def test_a_bad_batch_is_refused_with_the_cause(spoil, words):
    with pytest.raises(ServingError, match=words):
        batches.decode(io.BytesIO(spoil(BATCH.read_bytes())), "the file")


def test_records_are_bounded_and_repeats_do_not_push_out_a_rare_crash(folder, monkeypatch):
    monkeypatch.setattr(records, "MOST_RECORDS", 4)
    sample = json.loads(RECORD.read_text())
    for number, group in enumerate(["rare", *["often"] * 9]):
        records.write_record(
            folder, sample | {"id": str(number), "group": group, "time": 1.0 + number}
        )
    assert [records.read_record(path)["id"] for path in sorted(folder.iterdir())] == list("0789")
