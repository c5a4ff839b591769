"""The detector against a naive one, which works out all that precedes each event, and compares byte sets."""

import itertools
import random

import numpy as np
import pytest
from race_programs import WHOLE, Program, selection

from pytest_gpucheck.device import events, footprints
from pytest_gpucheck.device.events import HOST, Layout

PARTLY = (events.READ_SOME, events.WRITE_SOME)
KINDS = (*[events.READ] * 4, events.WRITE, events.WRITE, events.UPDATE, events.ATOMIC, *PARTLY)


def byte_set(start, layout):
    if layout.part:
        found = {
            start + byte
            for run in np.frombuffer(layout.part.runs, int).reshape(-1, 2)
            for byte in range(*run)
        }
        for count, stride in layout.part.steps:
            found = {byte + i * stride for byte in found for i in range(count)}
        return found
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
    """Every (rule, earlier site, blamed site): those that must be found and that may; then the doubts."""
    rows, before, found, optional, doubts = program.rows, predecessors(program), set(), set(), set()
    accesses = [
        (i, r, byte_set(r.start, program.layouts[r.layout]))
        for i, r in enumerate(rows)
        if r.kind <= events.WRITE_SOME
    ]
    for (i, first, one), (j, second, two) in itertools.combinations(accesses, 2):
        writes = max(first.kind, second.kind) >= events.WRITE and {first.kind, second.kind} != {events.ATOMIC}
        if first.subject == second.subject and writes and one & two and i not in before[j]:
            race = "host-race" if second.stream == HOST else "stream-race", first.site, second.site
            part, other = (one, two) if first.kind in PARTLY else (two, one)
            unknown = (first.kind in PARTLY) + (second.kind in PARTLY)
            is_covered = unknown == 1 and part <= other
            if not unknown or (is_covered and len(other) == max(other) - min(other) + 1):
                found.add(race)
            else:
                doubts.add(race[1:])
                optional.update([race] * is_covered)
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
                writes = [(w, r) for w, r, _ in accesses if r.subject in new and r.kind >= events.WRITE]
                found |= {("stream-race", use.site, r.site) for w, r in writes if u not in before[w]}
    return found, found | optional, doubts


def random_selection(rng):
    return selection(
        rng.choices(range(8), k=rng.randint(1, 3)), rng.randint(1, 2), rng.choice([(), ((2, 7),)])
    )


def random_view(rng):
    return rng.choice(
        [
            (0, (16,), (1,)),
            (0, (16,), (1,)),
            (rng.randrange(12), (rng.randint(1, 4),), (1,)),
            (rng.randrange(4), (4,), (4,)),
            (rng.randrange(3), (2, 2), (8, 1)),
            random_selection(rng),
        ]
    )


def random_program(rng):
    streams = range(1, rng.choice([2, 3, 4, 8]) + 1)
    program, pinned = Program(devices=[rng.choice([0, 0, 1]) for _ in streams]), 0
    owners, ids, careful = {}, itertools.count(1), rng.random()
    kept, reads_indices = -1, rng.random() < 0.6  # A block that outlives the graphs.
    graphs = [
        program.capture(*((rng.choice(KINDS), kept, random_view(rng)) for _ in range(3))),
        program.capture((events.WRITE_SOME, kept, WHOLE), (events.WRITE_SOME, kept, WHOLE)),
    ]
    for _ in range(rng.randint(5, 70)):
        stream, event, roll = rng.choice(streams), rng.randrange(3), rng.random()
        if roll < 0.12:
            owners[block := next(ids)] = stream
            program.allocate(stream, block)
        elif roll < 0.2 and owners:
            block = rng.choice(list(owners))
            program.free(owners.pop(block), block, rng.sample(streams, rng.choice([0, 0, 1, 2])))
        elif roll < 0.65:
            block = rng.choice([pinned, kept, *owners])
            for other in streams:
                if rng.random() < careful:
                    program.wait_stream(stream, other)
            user = HOST if block == pinned and rng.random() < 0.3 else stream
            if block == kept and rng.random() < 0.5:
                program.replay(stream, rng.choice(graphs), lambda: reads_indices and random_selection(rng))
            else:
                program.run(user, (rng.choice(KINDS), block, random_view(rng)))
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
    rng, rules, clean, in_doubt = random.Random(seed), set(), 0, 0
    for _ in range(150):
        program = random_program(rng)
        expected, allowed, doubts = oracle(program)
        detector = program.detect(batch=rng.choice([1, 7, 1000]), sweeps=rng.random() < 0.3)
        found = {
            (race.rule, race.earlier.site, (race.free if race.rule == "reuse-race" else race.later).site)
            for race in detector.races.values()
        }
        assert found <= allowed
        assert set(detector.doubts) <= doubts
        assert found or bool(detector.doubts) == bool(doubts)
        in_doubt += bool(doubts and not found)
        expected |= found & allowed
        assert bool(found) == bool(expected)
        assert {(rule, site) for rule, _, site in found} == {(rule, site) for rule, _, site in expected}
        first = min((site for _, _, site in expected), default=None)
        assert first == min((site for _, _, site in found), default=None)
        program.rows = [row._replace(site=0) for row in program.rows]  # As if all were one line in a loop.
        assert {race.rule for race in program.detect().races.values()} == {rule for rule, _, _ in found}
        rules |= {rule for rule, _, _ in found}
        clean += not found
    assert rules == {"stream-race", "reuse-race", "host-race"}
    assert clean > 10 and in_doubt > 2


def test_overlap_and_cover_agree_with_byte_sets():
    rng = random.Random(0)

    def view():
        if rng.random() < 0.3:
            start, sizes, strides, part = random_selection(rng)
            return start, Layout(sizes, strides, 1, part=part)
        rank, item = rng.randint(0, 3), rng.choice([1, 2, 4])
        sizes = tuple(rng.randint(1, 4) for _ in range(rank))
        return rng.randrange(12), Layout(sizes, tuple(rng.randrange(7) * item for _ in sizes), item)

    for _ in range(3000):
        first, second = view(), view()
        shapes = first[0], footprints.Shape.of(first[1]), second[0], footprints.Shape.of(second[1])
        assert footprints.overlap(*shapes) == bool(byte_set(*first) & byte_set(*second))
        assert not footprints.covers(*shapes) or byte_set(*first) >= byte_set(*second)
        assert footprints.covers(*shapes[:2], *shapes[:2])
