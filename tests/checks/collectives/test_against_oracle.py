"""Random programs, judged by the matcher and by a naive model that runs each stream's queue."""

import random
from collections import defaultdict, deque
from typing import NamedTuple

import pytest

from pytest_gpucheck.checks.collectives.calls import Made
from pytest_gpucheck.checks.collectives.job import Job
from pytest_gpucheck.checks.collectives.problems import Abandoned, Circle, Mismatch
from pytest_gpucheck.device.distributed.events import NOBODY, Arguments, Group, Request


class Line(NamedTuple):
    """One call, or one batch. Its rank waits for it `delay` lines later."""

    group: Group
    calls: tuple[Arguments, ...]
    stream: int
    delay: int


def random_program(chance, streams):
    """Correct as it is made, and then damaged in up to two places."""
    size = chance.randint(2, 4)
    groups = [Group(str(n), tuple(chance.sample(range(size), chance.randint(2, size)))) for n in range(3)]
    program = {rank: [] for rank in range(size)}
    for _ in range(chance.randint(1, 9)):
        group, count = chance.choice(groups), chance.randint(1, 2)
        places, calls = range(len(group.members)), defaultdict(list)
        if chance.random() < 0.5:
            kind = chance.choice(["all_reduce", "all_gather"])
            calls = {place: [Arguments(kind, "int8", count)] for place in places}
        for _ in range(0 if calls else chance.randint(1, 3)):
            source, target = chance.sample(places, 2)
            calls[source].append(Arguments("send", "int8", count, target))
            calls[target].append(Arguments("recv", "int8", count, source))
        for place, own in calls.items():
            line = Line(group, tuple(own), chance.randrange(streams), chance.choice([0, 0, 0, 1, 3]))
            program[group.members[place]].append(line)
    for _ in range(chance.randint(0, 2)):
        if lines := program[chance.randrange(size)]:
            line = lines.pop(chance.randrange(len(lines)))
            if chance.random() < 0.8:
                lines.insert(chance.randint(0, len(lines)), line)
    return program


def steps_of(lines):
    order = [(n, 0, "call", n) for n in range(len(lines))]
    order += [(n + line.delay, 1, "wait", n) for n, line in enumerate(lines)]
    return [(action, n) for _, _, action, n in sorted(order)]


def has_own_stream(line):
    return len(line.calls) == 1 and line.calls[0].is_to_one_peer


def pair(program):
    """Each call is (rank, line, place in its batch). Returns its partners, with None for a missing one."""
    series = defaultdict(lambda: defaultdict(list))
    for rank, lines in program.items():
        for n, line in enumerate(lines):
            for place, call in enumerate(line.calls):
                ranks = line.group.members
                if call.is_to_one_peer:
                    ranks = (rank, ranks[call.peer])[:: 1 if call.kind == "send" else -1]
                series[line.group, call.is_to_one_peer, ranks][rank].append((rank, n, place))
    return {
        call: [(by_rank[rank][position:] or [None])[0] for rank in ranks]
        for (_, _, ranks), by_rank in series.items()
        for calls in list(by_rank.values())
        for position, call in enumerate(calls)
    }


def never_complete(program, partners):
    queues, happened, running = defaultdict(deque), set(), set()
    for rank, lines in program.items():
        for action, n in steps_of(lines):
            line = lines[n]
            lane = rank, line.group, line.calls[0].peer if has_own_stream(line) else NOBODY
            if action == "call":
                calls = {(rank, n, place) for place in range(len(line.calls))}
                queues[rank, line.stream].append(("record", (rank, n, "start")))
                queues[lane] += ("wait", (rank, n, "start")), ("run", calls), ("record", (rank, n, "end"))
            else:
                queues[rank, line.stream].append(("wait", (rank, n, "end")))
    before = None
    while before != (before := (sum(map(len, queues.values())), len(running))):
        for queue in filter(None, queues.values()):
            action, subject = queue[0]
            if action == "run":
                running |= subject
            elif action == "record":
                happened.add(subject)
            if all(running >= set(partners[c]) for c in subject) if action == "run" else subject in happened:
                queue.popleft()
    return {call for call, all_of_them in partners.items() if not running >= set(all_of_them)}


def disagreeing(program, partners):
    def seen(call):
        arguments = program[call[0]][call[1]].calls[call[2]]
        return arguments.is_to_one_peer or arguments.kind, arguments.elements

    return {call for call, others in partners.items() if any(o and seen(o) != seen(call) for o in others)}


def match(program, partners, chance, hosts_wait):
    """In a random interleaving. With `hosts_wait`, a rank stops at a wait, as it does on the simulator."""
    job, made = Job(), set()
    steps = {rank: deque(steps_of(lines)) for rank, lines in program.items()}
    for rank in program:
        job.join(rank)
    for _ in range(5000):
        if not steps:
            job.conclude()
            return job
        rank = chance.choice(list(steps))
        if not steps[rank]:
            job.leave(rank, None, has_failed=False)
            del steps[rank]
            continue
        action, n = steps[rank][0]
        line = program[rank][n]
        numbers = [1 + 10 * n + place for place in range(len(line.calls))]
        if action == "call":
            for place, call in enumerate(line.calls):
                request = Request(line.group, call, str(rank), has_own_stream(line), line.stream, False, 0)
                batch = numbers[0] * (len(numbers) > 1)
                job.call(Made(rank, request, (("", n, str(place)),)), numbers[place], batch)
                made.add((rank, n, place))
        else:
            job.wait(rank, numbers, line.stream, 0)
            awaited = [place for place, call in enumerate(line.calls) if call.kind != "send"]
            lacking = [numbers[place] for place in awaited if not made >= set(partners[rank, n, place])]
            if hosts_wait and lacking:
                job.stall(rank, (tuple(lacking[:1]),), is_firm=True)
                if lacking[0] in job.members[rank].verdicts:
                    job.leave(rank, None, has_failed=True)
                    del steps[rank]
                continue
        steps[rank].popleft()
    pytest.fail("the ranks hang")


def blamed(problem):
    if isinstance(problem, Circle):
        calls = [link.call for link in problem.links]
    else:
        calls = problem.calls if isinstance(problem, Abandoned) else [problem.odd, problem.other]
    return {(made.rank, made.stack[0][1], int(made.stack[0][2])) for made in calls}


@pytest.mark.parametrize("hosts_wait", [False, True])
def test_the_matcher_agrees_with_the_oracle(hosts_wait):
    seen = defaultdict(int)
    for seed in range(1200):
        chance = random.Random(seed)
        program = random_program(chance, streams=1 if hosts_wait else chance.randint(1, 2))
        partners = pair(program)
        stuck, mismatched = never_complete(program, partners), disagreeing(program, partners)
        job = match(program, partners, chance, hosts_wait)
        assert bool(job.problems) == bool(stuck or mismatched), seed
        assert not job.open_calls, seed
        for problem in job.problems:
            assert blamed(problem) <= (mismatched if isinstance(problem, Mismatch) else stuck), seed
        if not stuck:
            groups = {program[rank][n].group for rank, n, _ in mismatched}
            assert sorted(problem.odd.request.group for problem in job.problems) == sorted(groups), seed
        seen[type(job.problems[0]) if job.problems else None] += 1
    assert min(seen[kind] for kind in (None, Mismatch, Abandoned, Circle)) > 30
