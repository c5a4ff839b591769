"""Logs as ranks write them, with no torch."""

import gc
import sys

import pytest

from pytest_gpucheck.checks.collectives import job, log
from pytest_gpucheck.checks.collectives.logbook import Logbook
from pytest_gpucheck.checks.collectives.problems import Abandoned, Circle, Mismatch, Unjudged
from pytest_gpucheck.device.distributed.events import NOBODY, Arguments, Group, Request

WORLD = Group("0", (0, 1))


class Rank:
    def __init__(self, path, rank, pid=None):
        self.rank, self.writer, self.number = rank, log.Writer(path), 0
        self.writer._pid = pid or 100 + rank
        self.writer.write("join", rank, 2)

    def define(self, definition, kind="all_reduce", count=1):
        arguments = Arguments(kind, "int8", count, 1 - self.rank if kind in ("send", "recv") else NOBODY)
        request = Request(WORLD, arguments, str(self.rank), arguments.is_to_one_peer, 0, True, 1)
        self.writer.write("define", definition, request, [["train.py", 1, "step"]])

    def repeat(self, definition):
        self.number += 1
        self.writer.write_call(definition, self.number, 0)

    def call(self, **arguments):
        self.define(0, **arguments)
        self.repeat(0)
        return self

    def leave(self):
        self.writer.write("leave", None, False, [])
        self.die()

    def die(self):
        self.writer.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


def problems(logbook):
    logbook.conclude()
    return list(logbook.take_problems())


def test_a_killed_rank_proves_no_deadlock(path):
    Rank(path, 0).call().leave()
    Rank(path, 1).die()
    assert problems(Logbook(path)) == [Unjudged("a call was still waiting for rank 1 at the end")]
    assert not path.exists()


def test_a_rank_with_no_log_is_not_checked(path):
    Rank(path, 0).call().leave()
    (problem,) = problems(Logbook(path))
    assert problem.reason.startswith("there is no log of rank 1")


def test_a_call_that_nccl_never_returned_from_counts(path):
    first, second = Rank(path, 0), Rank(path, 1)
    first.define(0)
    first.writer.write("attempt", 1, [[0, 1, 0]])
    second.leave()
    logbook = Logbook(path)
    assert problems(logbook) == []  # It may still be refused.
    first.die()
    assert list(map(type, problems(logbook))) == [Abandoned]


def test_a_restarted_job_is_not_matched_with_the_killed_one(path):
    Rank(path, 0).call(count=1).die()
    second, first = Rank(path, 1, pid=201), Rank(path, 0, pid=200)
    first.call(count=2).leave()
    second.call(count=2).leave()
    assert list(map(type, problems(Logbook(path)))) == [Unjudged]


def test_a_rank_may_be_a_whole_job_ahead(path):
    for rank in (0, 1):
        for count in (1, 2):
            Rank(path, rank).call(count=count).leave()
    assert problems(Logbook(path)) == []


def test_two_jobs_at_once_are_not_checked(path):
    ranks = [Rank(path, rank, pid) for pid, rank in enumerate([0, 0, 1, 1], 1)]
    for rank, count in zip(ranks, [1, 2, 2, 1], strict=True):
        rank.call(count=count)
    assert {problem.reason[:8] for problem in problems(Logbook(path))} == {"two jobs"}


def test_calls_after_an_earlier_tests_mismatch_are_not_checked(path):
    ranks, logbook = [Rank(path, rank).call(count=rank) for rank in (0, 1)], Logbook(path)
    assert list(map(type, problems(logbook))) == [Mismatch]
    assert problems(logbook) == []
    for rank in ranks:
        rank.call()
    assert list(map(type, problems(logbook))) == [Unjudged]


def test_half_a_line_is_left_for_later(path):
    Rank(path, 0).call(count=1)
    Rank(path, 1).call(count=2)
    whole, logbook = path.read_bytes(), Logbook(path)
    path.write_bytes(whole[:-4])
    logbook.catch_up()
    assert not list(logbook.take_problems())
    path.write_bytes(whole)
    assert list(map(type, problems(logbook))) == [Mismatch]


def test_too_many_open_calls_are_refused(path, monkeypatch):
    monkeypatch.setattr(job, "MOST_OPEN_CALLS", 1000)
    first, _ = Rank(path, 0).call(), Rank(path, 1)
    for _ in range(1100):
        first.repeat(0)
    (problem,) = problems(Logbook(path))
    assert "calls were waiting for other ranks at once" in problem.reason


@pytest.mark.parametrize(("kinds", "found"), [(["all_reduce"] * 2, []), (["send", "recv"], [Circle])])
def test_memory_stays_flat(path, kinds, found):
    ranks, logbook, blocks = (Rank(path, 0), Rank(path, 1)), Logbook(path), []
    for rank in ranks:
        for definition, kind in enumerate(kinds):
            rank.define(definition, kind)
    for _ in range(2):
        for rank in ranks * 1500:
            rank.repeat(0)
            rank.repeat(1)
        logbook.catch_up()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 300
    assert list(map(type, problems(logbook))) == found
