"""Results with hostile text in every field, for all the reports."""

import pytest

from pytest_gpucheck import Evidence, Finding, Location, Rule, Unchecked
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.policy.suppressions import Suppression

HOSTILE = (
    "</pre></script><img src=x onerror=\"document.title='run'\">"
    "{0} a[3](x) 100%0A,\r\n::error::x ##[error] \x1b[2J\udcff"
)


@pytest.fixture
def hostile():
    return HOSTILE


@pytest.fixture
def hostile_results():
    text = HOSTILE
    here, there = Location(f"a b/{text}.py", 3, text, text), Location("/opt/other.py", 0, text, text)
    step = {"lane": 0, "kind": text, "label": text, "where": text, "after": None}
    timeline = {"lanes": [text, text], "steps": [step, {**step, "lane": 1}], "earlier": 0, "later": 1}
    evidence = (Evidence(text, (here,)), Evidence(text, (there,)))
    common = {
        "evidence": evidence,
        "why": text,
        "fix": text,
        "related": there,
        "check": "own",
        "nodeid": text,
    }
    results = Results.of(
        text,
        [text],
        [
            Finding(
                "own-bug", text, here, details={"timeline": timeline}, help="javascript:alert(1)", **common
            ),
            Finding("own-smell", text, here, severity="warning", help=text, **common),
            Finding("own-bug", text, here, silenced=text, silenced_reason=text, **common),
            Unchecked(text, "own", text),
        ],
    )
    results.rules = {"own-bug": Rule("own-bug", text, help="https://example.com/own-bug", check="own")}
    results.unused = [Suppression(text, ("own-bug",), text)]
    return results
