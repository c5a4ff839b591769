"""Files that users keep. Those in `stored` must open in every later release: never write them again."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_gpucheck import Evidence, Finding, Location
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.cli import main
from pytest_gpucheck.policy.baseline import Baseline, Entry, fingerprint, update_file
from pytest_gpucheck.reporting import json_report

STORED = Path(__file__).parent / "stored"
BASELINE = (STORED / "baseline-v1.json").read_text(encoding="utf-8")
RACE = Finding(
    "stream-race",
    "a race",
    Location("src/train.py", 31, "step", "loss = größe(batch)"),
    related=Location(
        "/venv/lib/python3.11/site-packages/loader/core.py", 22, "prefetch", "buffer.copy_(batch)"
    ),
    nodeid="tests/test_train.py::test_step",
)


def test_baseline_of_version_1():
    assert Baseline.read(STORED / "baseline-v1.json").allowances() == {fingerprint(RACE): 1}
    assert fingerprint(RACE) == "cadf0753b1914850a742"  # Code scanning keeps it, to follow an alert.


def test_baseline_of_version_1_with_scopes():
    entry = Entry.of(replace(RACE, scopes=("Trainer.step", "Loader.prefetch")))
    assert Baseline.read(STORED / "baseline-v1-scopes.json").allowances() == {entry.key: 1}
    assert entry.key != entry.fingerprint == fingerprint(RACE)


def test_report_of_version_1():
    results = json_report.read(STORED / "report-v1.json")
    assert [(f.rule, str(f.location), f.severity) for f in results.findings] == [
        ("toy-bug", "test_it.py:2", "error"),
        ("toy-smell", "test_it.py:3", "warning"),
    ]
    assert (len(results.checked), len(results.silenced), results.unchecked[0].reason) == (3, 1, "too dark")
    assert results.counts == {"toy": {"calls": 4}} and results.unused[0].pattern == "nowhere/"


def test_fingerprint_ignores_the_installation_and_the_order_of_the_pair():
    elsewhere = replace(RACE.related, path=".venv/lib/python3.13/site-packages/loader/core.py", line=9)
    assert fingerprint(replace(RACE, location=elsewhere, related=RACE.location)) == fingerprint(RACE)
    others = [
        replace(RACE, rule="host-race"),
        replace(RACE, related=None),
        *(
            replace(RACE, location=replace(RACE.location, **{part: "x"}))
            for part in ("path", "function", "source")
        ),
    ]
    assert len({fingerprint(finding) for finding in [RACE, *others]}) == 6


def test_findings_with_no_line_are_told_apart_by_their_tests():
    tests = ["t.py::a[1]", "t.py::a[2]", "t.py::b"]
    assert len({fingerprint(Finding("nan", "", Location("t.py", 1), nodeid=test)) for test in tests}) == 2


def test_fingerprint_is_the_same_where_python_inlines_comprehensions():
    inner = replace(RACE.location, function="<listcomp>")
    finding = replace(RACE, location=inner, evidence=(Evidence("Read", (inner, RACE.location)),))
    assert fingerprint(finding) == fingerprint(RACE)


@pytest.mark.parametrize(
    "content",
    [
        BASELINE.replace("\n", "\r\n").encode("utf-8-sig"),
        BASELINE.encode("utf-16"),
        re.sub(r'"(\w+":|stream-race)', lambda found: found[0].upper(), BASELINE).encode(),
        BASELINE.replace("src/train", "src\\\\train").encode(),
    ],
    ids=["bom-crlf", "utf-16", "letter-case", "backslashes"],
)
def test_baseline_as_people_save_it(tmp_path, content):
    path = tmp_path / "baseline.json"
    path.write_bytes(content)
    assert Baseline.read(path).allowances() == {fingerprint(RACE): 1}
    update_file(path, [RACE], {})
    assert path.read_bytes() == content  # Nothing changed, so the checkout stays clean.


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (BASELINE[:80], "not valid JSON"),
        ("<<<<<<< HEAD\n" + BASELINE, "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no version"),
        (BASELINE.replace('"version": 1', '"version": 2'), "has version 2"),
        ('{"version": 1, "findings": []}', "no list of entries"),
        (BASELINE.replace('"count": 1', '"count": "one"'), "entry 1 of"),
        ('{"version": 1, "entries": [3]}', "entry 1 of"),
    ],
    ids=lambda text: text[:16],
)
def test_corrupt_baseline(tmp_path, text, message):
    path = tmp_path / "baseline.json"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(BadFile, match=message) as refusal:
        update_file(path, [RACE], {})
    assert str(path) in str(refusal.value) and path.read_text(encoding="utf-8") == text


def test_failed_write_leaves_the_old_baseline_whole(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space")

    path = tmp_path / "baseline.json"
    path.write_text(BASELINE, encoding="utf-8")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        update_file(path, [replace(RACE, rule="host-race")], {})
    assert list(tmp_path.iterdir()) == [path] and path.read_text(encoding="utf-8") == BASELINE


def changed_report(**fields):
    return json.dumps({**json.loads((STORED / "report-v1.json").read_text()), **fields})


@pytest.mark.parametrize(
    "text",
    [None, "{", BASELINE, changed_report(version=2), changed_report(findings=[{}]), changed_report(device=3)],
    ids=["missing", "cut", "baseline", "newer", "empty-finding", "wrong-type"],
)
def test_merge_refuses_a_bad_report_by_name_and_writes_nothing(tmp_path, capsys, text):
    path, merged = tmp_path / "shard.json", tmp_path / "merged.json"
    if text:
        path.write_text(text, encoding="utf-8")
    assert main(["merge", str(STORED / "report-v1.json"), str(path), f"--json={merged}"]) == 2
    assert str(path) in capsys.readouterr().err and not merged.exists()
