"""The detector against a naive one, which works out all that precedes each event, and compares byte sets."""

import itertools
import random

import pytest
from race_programs import Program

from pytest_gpucheck.device import events, footprints
from pytest_gpucheck.device.events import HOST, Layout


def byte_set(start, layout):
    offsets = itertools.product(*(range(size) for size in layout.sizes), range(layout.item_size))
    return {
        start + sum(i * stride for i, stride in zip(index, (*layout.strides, 1), strict=True))
        for index in offsets
    }


def predecessors(program):
    """For each row, the indices of all rows that happen before it."""
    before, last_on, recorded, host = [], {}, {}, set()

    def through(index):
        return set() if index is None else before[index] | {index}

    for index, row in enumerate(program.rows):
        if row.kind == events.SYNC_STREAM:
            host |= through(last_on.get(row.stream))
        elif row.kind == events.SYNC_EVENT:
            host |= through(recorded.get(row.subject))
        elif row.kind == events.SYNC_DEVICE:
            host |= set().union(
                *(through(i) for s, i in last_on.items() if program.devices[s] == row.subject)
            )
        elif row.kind == events.FORGET_EVENT:
            recorded.pop(row.subject, None)
        waited = through(recorded.get(row.subject)) if row.kind == events.WAIT else set()
        before.append(host | through(last_on.get(row.stream)) | waited)
        if row.stream == HOST:
            host = host | {index}
        else:
            last_on[row.stream] = index
        if row.kind == events.RECORD:
            recorded[row.subject] = index
    return before


def oracle(program):
    """Every (rule, earlier site, blamed site)."""
    rows, before, found = program.rows, predecessors(program), set()
    accesses = [
        (i, r, byte_set(r.start, program.layouts[r.layout]))
        for i, r in enumerate(rows)
        if r.kind <= events.WRITE
    ]
    for (i, first, one), (j, second, two) in itertools.combinations(accesses, 2):
        writes = events.WRITE in (first.kind, second.kind)
        if first.subject == second.subject and writes and one & two and i not in before[j]:
            found.add(("host-race" if second.stream == HOST else "stream-race", first.site, second.site))
    allocations = [(i, row) for i, row in enumerate(rows) if row.kind == events.ALLOCATE]
    for f, free in enumerate(rows):
        if free.kind != events.FREE:
            continue
        later = [(a, row) for a, row in allocations if a > f and row.stream == free.stream]
        keepers = [
            k for k, row in enumerate(rows) if row.kind == events.KEEP_FOR and row.subject == free.subject
        ]
        for u, use, _ in accesses:
            if use.subject != free.subject or not later:
                continue
            if not any(u in before[k] for k in [later[0][0], *keepers]):
                found.add(("reuse-race", use.site, free.site))
            if use.stream == free.stream:  # Any block that the owner allocates from now on may be this one.
                new = {row.subject for _, row in later}
                writes = [(w, r) for w, r, _ in accesses if r.subject in new and r.kind == events.WRITE]
                found |= {("stream-race", use.site, r.site) for w, r in writes if u not in before[w]}
    return found


def random_view(rng):
    return rng.choice(
        [
            (0, (16,), (1,)),
            (0, (16,), (1,)),
            (rng.randrange(12), (rng.randint(1, 4),), (1,)),
            (rng.randrange(4), (4,), (4,)),
            (rng.randrange(3), (2, 2), (8, 1)),
        ]
    )


def random_program(rng):
    streams = range(1, rng.choice([2, 3, 4, 8]) + 1)
    program, pinned = Program(devices=[rng.choice([0, 0, 1]) for _ in streams]), 0
    owners, ids, careful = {}, itertools.count(1), rng.random()
    for _ in range(rng.randint(5, 70)):
        stream, event, roll = rng.choice(streams), rng.randrange(3), rng.random()
        if roll < 0.12:
            owners[block := next(ids)] = stream
            program.allocate(stream, block)
        elif roll < 0.2 and owners:
            block = rng.choice(list(owners))
            program.free(owners.pop(block), block, rng.sample(streams, rng.choice([0, 0, 1, 2])))
        elif roll < 0.65:
            block = rng.choice([pinned, *owners])
            for other in streams:
                if rng.random() < careful:
                    program.wait_stream(stream, other)
            user = HOST if block == pinned and rng.random() < 0.3 else stream
            rng.choice([program.read, program.write])(user, block, random_view(rng))
        elif roll < 0.9:
            rng.choice([program.record, program.wait])(stream, event)
        else:
            wait, argument = rng.choice(
                [
                    (program.synchronize_event, event),
                    (program.delete, event),
                    (program.synchronize_stream, stream),
                    (program.synchronize, rng.randrange(2)),
                ]
            )
            wait(argument)
    return program


@pytest.mark.parametrize("seed", range(4))
def test_detector_agrees_with_the_oracle(seed):
    rng, rules, clean = random.Random(seed), set(), 0
    for _ in range(150):
        program = random_program(rng)
        expected, detector = oracle(program), program.detect(batch=rng.choice([1, 7, 1000]))
        found = {
            (race.rule, race.earlier.site, (race.free if race.rule == "reuse-race" else race.later).site)
            for race in detector.races.values()
        }
        assert found <= expected
        assert bool(found) == bool(expected)
        if len(program.devices) <= 5:  # With more streams, an access can stand in for those that it follows.
            assert {(rule, site) for rule, _, site in found} == {(rule, site) for rule, _, site in expected}
        first = min((site for _, _, site in expected), default=None)
        assert first == min((site for _, _, site in found), default=None)
        program.rows = [row._replace(site=0) for row in program.rows]  # As if all were one line in a loop.
        assert {race.rule for race in program.detect().races.values()} == {rule for rule, _, _ in found}
        rules |= {rule for rule, _, _ in found}
        clean += not found
    assert rules == {"stream-race", "reuse-race", "host-race"}
    assert clean > 10


def test_overlap_and_cover_agree_with_byte_sets():
    rng = random.Random(0)

    def view():
        rank, item = rng.randint(0, 3), rng.choice([1, 2, 4])
        sizes = tuple(rng.randint(1, 4) for _ in range(rank))
        return rng.randrange(12), Layout(sizes, tuple(rng.randrange(7) * item for _ in sizes), item)

    for _ in range(3000):
        first, second = view(), view()
        shapes = first[0], footprints.Shape.of(first[1]), second[0], footprints.Shape.of(second[1])
        assert footprints.overlap(*shapes) == bool(byte_set(*first) & byte_set(*second))
        assert not footprints.covers(*shapes) or byte_set(*first) >= byte_set(*second)
        assert footprints.covers(*shapes[:2], *shapes[:2])
