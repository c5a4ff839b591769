"""Races that one fix mends are shown once."""

import pytest
from harness import run_pytest

LIBRARY = """\
import torch

def download(tensors):
    copies = [one.to("cpu", non_blocking=True) for one in tensors]
    torch.cuda.synchronize()
    return copies
"""
TESTS = """\
import pytest, torch
from library import download

@pytest.fixture
def copies():
    return download([torch.ones(4, device="cuda:1") for _ in range(2)])

def test_sum(copies):
    copies[0].sum()
    torch.ones(1, device="cuda").item()
    copies[1].max()

def test_list(copies):
    copies[1].tolist()
"""
NAMES = """\
import torch

def test_backwards():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        x = torch.ones(4, device="cuda")
    producer.wait_stream(consumer)
    with torch.cuda.stream(consumer):
        x.neg()
        x.abs()

def test_no_wait():
    copier = next(iter([torch.cuda.Stream()]))
    with torch.cuda.stream(copier):
        x = torch.ones(4, device="cuda")
    x.neg()
    x.abs()

def test_stream_instead_of_host():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    main.wait_stream(side)
    host.sum()
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    files = {"library": LIBRARY, "test_it": TESTS, "test_names": NAMES}
    files["mended"] = LIBRARY.replace("synchronize()\n", "synchronize()\n    torch.cuda.synchronize(1)\n")
    files["test_mended"] = TESTS.replace("library", "mended")
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    options = "--gpucheck", "--gpucheck-checks=races", "-rN", "--gpucheck-html=page.html"
    result = run_pytest(folder, *options, device="sim")
    result.page = (folder / "page.html").read_text()
    return result


def test_one_short_wait_is_told_once_for_all_its_readers(outcome):
    findings = outcome.findings("test_sum") + outcome.findings("test_list")
    assert [(one["line"], one["fix_at"]["line"]) for one in findings] == [(9, 5), (11, 5), (14, 5)]
    assert (
        outcome.output.count("Fix: at library.py:5, wait for cuda:1 too: add torch.cuda.synchronize(1).") == 1
    )
    assert "The fix at library.py:5 mends this too. It is shown under test_it.py::test_" in outcome.output
    assert "  and 2 more lines, with one fix at library.py:5\n" in outcome.output


def test_the_fix_clears_it(outcome):
    assert [outcome.outcomes[f"test_mended.py::test_{name}"] for name in ("sum", "list")] == ["passed"] * 2


@pytest.mark.parametrize(
    ("test", "fix"),
    [
        ("backwards", "at test_names.py:7, wait the other way round: add consumer.wait_stream(producer)"),
        ("no_wait", "before test_names.py:16, add torch.cuda.current_stream().wait_stream(copier)"),
        ("stream_instead_of_host", "at test_names.py:23, also make the host wait: add side.synchronize()"),
    ],
)
def test_fix_uses_the_users_names(outcome, test, fix):
    assert {finding["fix"] for finding in outcome.findings(f"test_{test}")} == {fix}
    assert outcome.output.count(fix) == 1


def test_page_opens_with_the_causes_and_shows_the_lines_around_each(outcome):
    causes, _, findings = outcome.page.partition('<section id="findings">')
    assert "<h2>4 causes</h2>" in causes and "3 findings in 2 tests" in causes
    assert 'data-line="6">    return copies</pre>' in findings
