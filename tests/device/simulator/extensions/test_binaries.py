"""The choice of PTX in a binary, and of architecture for a build."""

import struct

import cramjam
import pytest

from pytest_gpucheck.device.simulator.extensions import fatbin
from pytest_gpucheck.device.simulator.extensions.elf import Library
from pytest_gpucheck.device.toolkit import for_the_simulator

PTX, MACHINE_CODE = 1, 2


def entry(kind, architecture, text=b"", pack=None):
    stored = bytes(pack(text)) if pack else text
    padded = stored + bytes(-len(stored) % 8)
    sizes = (len(stored), len(text)) if pack else (0, 0)
    return struct.pack("<H2xIQI8xI24xQ", kind, 64, len(padded), sizes[0], architecture, sizes[1]) + padded


def section(*entries):
    body = b"".join(entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@pytest.mark.parametrize(
    ("held", "chosen"),
    [
        ([(PTX, 75), (PTX, 80), (PTX, 90)], 80),
        ([(MACHINE_CODE, 80), (PTX, 75)], 75),
        ([(MACHINE_CODE, 90), (PTX, 100), (PTX, 90)], 90),
        ([(MACHINE_CODE, 80), (PTX, 120)], None),
        ([(MACHINE_CODE, 90)], None),
    ],
)
def test_ptx_that_an_a100_takes(held, chosen):
    [codes] = fatbin.each_in(memoryview(section(*(entry(*one) for one in held))))
    code = fatbin.runnable(codes, 80)
    assert (code and code.architecture) == chosen


def test_each_way_of_packing():
    text = b".version 9.0\n" * 9
    packs = [None, cramjam.zstd.compress, lambda data: cramjam.lz4.compress_block(data, store_size=False)]
    files = bytes(8).join(section(entry(PTX, 80, text + b"\0", pack)) for pack in packs)
    assert [code.text() for [code] in fatbin.each_in(memoryview(files))] == [text.decode()] * 3


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ("-O3", "80"),
        ("-O3 -arch=native", "80"),
        ("-gencode arch=compute_70,code=sm_70 -O3 -gencode=arch=compute_90,code=sm_90", "80"),
        ("-O3 --gpu-architecture sm_86 -lineinfo", "86"),
        ("'-gencode=arch=compute_90a,code=[sm_90a,compute_90a]' -O3", "90a"),
    ],
)
def test_architecture_of_a_build(flags, target):
    assert for_the_simulator(flags, 80).split() == [
        "-O3",
        f"-gencode=arch=compute_{target},code=compute_{target}",
        "-lineinfo",
    ]


@pytest.mark.parametrize("contents", [b"", b"INPUT(-lc)", b"\x7fELF\x02\x01" + b"\xff" * 99])
def test_file_that_is_no_library(tmp_path, contents):
    (tmp_path / "lib.so").write_bytes(contents)
    with pytest.raises(ValueError):
        Library(tmp_path / "lib.so")
