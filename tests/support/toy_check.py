"""A check that reports what tests tell it to. It needs no torch, so a run with it is quick."""

import sys

import pytest

from pytest_gpucheck import Check, Count, Deferred, Evidence, Finding, Rule, Unchecked

_events = []


def here(depth=1):
    """The caller's stack, to pass as `earlier`."""
    return Toy.sources.user_stack(sys._getframe(depth)) if Toy.sources else ()


def finding(rule, stack, earlier=(), **fields):
    evidence = (Evidence("Here", stack), *([Evidence("Earlier", earlier)] if earlier else []))
    fields = {"message": f"{stack[0]} is at fault", "fix": "mend it", **fields}
    return Finding(rule, location=stack[0], evidence=evidence, related=next(iter(earlier), None), **fields)


def bug(earlier=(), **fields):
    if stack := here(2):
        _events.append(finding("toy-bug", stack, earlier, **fields))


def smell():
    _events.append(finding("toy-smell", here(2)))


def late_bug():
    """Is reported at the end of the run."""
    _events.append(Deferred(finding("toy-bug", here(2)).to_json()))


def late_nothing():
    _events.append(Deferred(None))


def blind(reason="too dark"):
    _events.append(Unchecked(reason))


def emit(result):
    _events.append(result)


class Toy(Check):
    name = "toy"
    rules = (
        Rule("toy-bug", "A bug", help="https://example.com/toy-bug"),
        Rule("toy-smell", "A smell", "warning"),
    )
    sources = None

    def start(self):
        Toy.sources = self.run.sources

    def after_phase(self, test, phase):
        if phase == "call":
            yield Count("calls")
        while _events:
            event = _events.pop(0)
            yield event() if callable(event) else event

    def finish(self, deferred, interrupted):
        for work in deferred:
            if interrupted:
                yield Unchecked("no time to finish", nodeid=work.nodeid)
            elif work.data:
                yield Finding.from_json({**work.data, "nodeid": work.nodeid})

    def summarize(self, counts):
        return f"{counts['calls']} calls"


@pytest.hookimpl(optionalhook=True)
def pytest_gpucheck_checks():
    return [Toy]
