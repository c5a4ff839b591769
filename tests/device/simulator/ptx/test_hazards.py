"""What the machine finds in CUDA kernels, each beside its fixed twin, and what it says they touched."""

import re
from pathlib import Path

import numpy as np
import pytest
from bare_engine import aligned, compiled, launch, run_clean

from pytest_gpucheck.device.kernel_events import Argument

SOURCE = Path(__file__).with_name("cuda") / "hazards.cu"
LABELS = {
    found[1]: (found[2], SOURCE.read_text().count("\n", 0, found.end()) + 1)
    for found in re.finditer(r"^KERNEL\((\w+)\).*?// ([A-Z_]+)$", SOURCE.read_text(), re.S | re.M)
}


@pytest.fixture(scope="module")
def module():
    return compiled(SOURCE, "-arch=compute_80")


def neighbours():
    return list(aligned(np.arange(256, dtype=np.float32)).reshape(2, 128))


@pytest.mark.parametrize("name", LABELS)
def test_hazard_and_its_twin(module, name):
    run_clean(module, name, 2, 64, *neighbours(), 1)
    cause, line = LABELS[name]
    hazards = launch(module, name, 2, 64, *neighbours(), 0).hazards
    assert {hazard.cause.name for hazard in hazards} == {cause}
    for hazard in hazards:
        assert line in [step.lines[-1].line for step in (hazard.access, hazard.other) if step]


def test_overrun_is_described_and_dropped(module):
    x, out = neighbours()
    outcome = launch(module, "overrun_into_the_next_storage", 2, 64, x, out, 0)
    [hazard], [storage] = outcome.hazards, outcome.storages
    assert (hazard.access.block, hazard.access.thread, hazard.access.action) == (
        (1, 0, 0),
        (63, 0, 0),
        "write",
    )
    assert (hazard.parameter, hazard.offset, hazard.size, hazard.memory.size) == (0, 512, 4, 512)
    assert out[0] == 128
    assert (list(storage.read), list(storage.written)) == ([], [x.ctypes.data + 4, x.ctypes.data + 512])


@pytest.mark.parametrize(
    ("shape", "strides", "element", "index"),
    [
        ((3, 10), (16, 1), 27, (1, 11)),
        ((4, 3), (1, 4), 13, (1, 3)),
        ((6, 4), (4, 1), -1, (-1, 3)),
        ((1, 8), (1, 1), 9, (0, 9)),
        ((5,), (2,), 3, None),
        ((6,), (0,), 2, None),
    ],
)
def test_index_of_an_address(shape, strides, element, index):
    assert Argument("x", 1000, shape, strides, 4, "float32").index_at(1000 + 4 * element) == index
