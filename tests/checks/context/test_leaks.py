"""The four leak rules, through pytest."""

import textwrap
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest

CASES = Path(__file__).with_name("cases")
LABELLED = labelled_tests(CASES)
CONTEXT = ("--gpucheck", "--gpucheck-checks=context")


@pytest.fixture(scope="module", params=DEVICES)
def outcome(request):
    return run_pytest(CASES, *CONTEXT, *sorted(map(str, CASES.glob("test_*.py"))), device=request.param)


@pytest.mark.parametrize("test", LABELLED)
def test_labelled_case(outcome, test):
    assert_as_labelled(outcome, test, LABELLED[test])


def test_leaks_are_warnings(outcome):
    assert {finding["severity"] for finding in outcome.findings()} == {"warning"}
    assert outcome.exit_code == 0


@pytest.mark.parametrize(
    ("test", "holder"),
    [
        ("test_bug_small_view_keeps_a_large_tensor", "test_context_memory.Monitor.samples[0]"),
        ("test_bug_method_cache_keeps_the_model", "Detector.anchor_count (its cache) (a key).head.weight"),
        ("test_bug_loss_history_keeps_the_graph", "test_context_holders.HISTORY[0].grad_fn"),
        ("test_bug_mutable_default_argument", "test_context_holders.remember (a default argument)[0]"),
        ("test_bug_function_fixture_registers_its_model", "REGISTRY['model'].weight"),
        ("test_bug_cache_whose_keys_are_data", "test_context_holders.CLIENTS[...][...]"),
        ("test_bug_modules_whose_keys_are_data", "test_context_holders.TENANTS[...].weight"),
    ],
)
def test_holder_is_named(outcome, test, holder):
    assert outcome.findings(test)[0]["message"].endswith(holder)


@pytest.fixture(scope="module")
def scopes():
    return run_pytest(CASES / "scopes", *CONTEXT, device="sim")


def test_only_the_test_that_leaks_is_blamed_and_nothing_is_restored(scopes):
    assert [(finding["rule"], finding["nodeid"]) for finding in scopes.findings()] == [
        ("state-leak", "test_scopes.py::test_fails_before_it_restores")
    ]
    assert [name for name, result in scopes.outcomes.items() if result != "passed"] == [
        "test_scopes.py::test_fails_before_it_restores"
    ]
    assert scopes.unchecked() == []


def test_report(scopes):
    report = """
        state-leak: test_scopes.py:75 leaves cudnn.benchmark at True (it was False)

          Set, and not put back before the test ended, at
            test_scopes.py:75 in test_fails_before_it_restores
              75 | torch.backends.cudnn.benchmark = True

          Why: the setting is global, so later tests run with it, and pass or fail by their order.
          Fix: In a test, use monkeypatch.setattr(torch.backends.cudnn, 'benchmark', ...), which puts it back.
        """
    assert textwrap.dedent(report) in scopes.output


@pytest.mark.parametrize(
    "note",
    [
        "an import at conftest.py:3 leaves cudnn.deterministic at True",
        "an import at imported_late.py:3 leaves the flash attention backend at False",
        "the session fixture never_undone leaves the cudnn attention backend at False",
    ],
)
def test_imports_and_wider_fixtures_get_a_line_in_the_summary(scopes, note):
    assert note in scopes.output
    assert "default dtype" not in scopes.output


def test_restoring_and_the_threshold():
    options = ("-ogpucheck_restore_state=true", "-ogpucheck_leak_threshold=4KiB")
    outcome = run_pytest(CASES / "restored", *CONTEXT, *options, device="sim")
    assert set(outcome.outcomes.values()) == {"passed"}
    assert {finding["line"] for finding in outcome.findings("test_leaks_everything")} == set(range(9, 19))
    assert outcome.findings("test_starts_afresh") == outcome.unchecked() == []


def test_state_leak_needs_neither_device_nor_compiler(tmp_path):
    (tmp_path / "test_it.py").write_text("import torch\ndef test_it():\n    torch.set_grad_enabled(False)\n")
    environment = {"CXX": "no-such-compiler", "GPUCHECK_CACHE": str(tmp_path / "cache")}
    outcome = run_pytest(tmp_path, *CONTEXT, device="none", env=environment)
    assert [finding["message"] for finding in outcome.findings()] == [
        "the test at test_it.py:2 leaves grad mode at False (it was True)"
    ]


def test_bad_threshold_is_refused(tmp_path):
    outcome = run_pytest(tmp_path, *CONTEXT, "-ogpucheck_leak_threshold=large")
    assert "gpucheck_leak_threshold: 'large' is not a size" in outcome.output
