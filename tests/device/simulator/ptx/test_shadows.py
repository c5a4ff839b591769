"""The machine's notes about global memory stay small, and packing them loses nothing."""

from pathlib import Path

import numpy as np
import pytest
from bare_engine import aligned, compiled, launch, run_clean

ALWAYS_PACK, NEVER_PACK = -(2**40), 2**40
# The stride, how sparse a random choice is, how many blocks read each element, and a block's threads.
PATTERNS = {
    "contiguous": (1, 0, 0, 128),
    "every other": (2, 0, 0, 128),
    "read by three blocks": (2, 0, 3, 128),
    "a column": (260, 0, 0, 128),
    "a block for each row": (48, 0, 0, 1),
    "a random half": (1, 2, 0, 128),
    "a random 64th": (1, 64, 0, 128),
    "a random gather": (1, 64, 1, 128),
}


@pytest.fixture(scope="module")
def module():
    return compiled(Path(__file__).with_name("cuda") / "patterns.cu", "-arch=compute_80")


def run(module, pattern, dtype, count, victim):
    stride, sparseness, readers, threads = PATTERNS[pattern]
    x, mask = np.zeros(count * (sparseness or stride), dtype), max(count * sparseness - 1, 0)
    blocks = count // threads * max(readers, 1)
    return launch(module, dtype, blocks, threads, x, count, stride, mask, readers, victim, free_room=1 << 16)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_shadow_grows_by_at_most_four_bytes_for_each_byte_touched(module, pattern, dtype):
    few, many, victim = 1 << 13, 1 << 16, 4321
    small, large = run(module, pattern, dtype, few, -1), run(module, pattern, dtype, many, victim)
    # It takes up to ten bytes to say which thread has read and written an element at a random place.
    most = max(4 * np.dtype(dtype).itemsize, 10 * ("random" in pattern))
    assert 0 < large.shadow_bytes <= small.shadow_bytes + most * (many - few)
    threads = PATTERNS[pattern][3]
    assert small.hazards == []
    assert victim in {hazard.other.block[0] * threads + hazard.other.thread[0] for hazard in large.hazards}


def test_rounds_of_a_loop_take_no_room(module):
    outcome = run_clean(module, "rounds", 1, 64, aligned(np.zeros(64, np.int32)), 20_000, free_room=1 << 14)
    assert outcome.shadow_bytes < 1 << 15


@pytest.mark.parametrize("size", [1 << 12, 1 << 16, 1 << 20, 1 << 23])
def test_packing_changes_no_finding_and_no_set_of_bytes(module, size):
    random, shape = np.random.default_rng(size), (24 * 64, 12)
    kinds = random.choice([0, 1, 2, 4, 5, 6, 10], shape)
    offsets = random.integers(0, size, shape) >> (kinds & 3) << (kinds & 3)
    x, sums = aligned(np.zeros(size, np.int8)), aligned(np.zeros(shape[0], np.int32))
    lists, outcomes = aligned((offsets << 4 | kinds).astype(np.int32)), []
    for free_room in (NEVER_PACK, ALWAYS_PACK):
        x[:] = 0
        outcomes.append(launch(module, "listed", 24, 64, x, lists, 12, sums, free_room=free_room))
    plain, packed = outcomes
    assert plain.hazards
    assert packed.hazards == plain.hazards
    assert packed.storages == plain.storages
    [storage] = [one for one in packed.storages if one.start == x.ctypes.data]
    expected, found = np.zeros((2, size), bool)
    for byte in range(4):
        expected[offsets[(kinds >> 2 == 1) & (byte < 1 << (kinds & 3))] + byte] = True
    for start, end in np.reshape(storage.written, (-1, 2)) - storage.start:
        found[start:end] = True
    assert np.array_equal(found, expected)
