"""Compiles CUDA with nvcc, and runs it on the PTX engine over NumPy arrays, with no torch."""

import subprocess

import numpy as np
import pytest

from pytest_gpucheck.device import toolkit
from pytest_gpucheck.device.simulator.ptx import Launch, Module, machine
from pytest_gpucheck.device.simulator.ptx.interface import Allocation, Find, Status


def cuda_home():
    return toolkit.find() or pytest.skip("needs nvcc")


def compiled(source, *flags):
    command = [
        cuda_home() / "bin" / "nvcc",
        "-ptx",
        "-lineinfo",
        "-std=c++17",
        *flags,
        source,
        "-o",
        "/dev/stdout",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Module(done.stdout)


def aligned(values):
    """A copy that starts where a tensor would."""
    values = np.asarray(values)
    room = np.empty(values.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def launch(module, name, grid, block, *arguments, shared=0, **limits):
    """An array is passed by its address, and a NumPy scalar or an int (as 32 bits) by its value."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]

    def find(address, found):
        for array in arrays:
            if 0 <= address - array.ctypes.data < array.nbytes:
                found[0] = Allocation(array.ctypes.data, array.nbytes, 0, 0)
                return True
        return False

    def encoded(argument):
        if isinstance(argument, np.ndarray):
            return np.uint64(argument.ctypes.data).tobytes()
        return (np.int32(argument) if isinstance(argument, int) else argument).tobytes()

    shapes = [(*(size if isinstance(size, tuple) else (size,)), 1, 1)[:3] for size in (grid, block)]
    request = Launch(module.kernel(name), *shapes, shared, [*map(encoded, arguments)])
    return machine.run(request, Find(find), **limits)


def run_clean(module, name, *arguments, **options):
    outcome = launch(module, name, *arguments, **options)
    assert outcome.status is Status.DONE, module.kernel(name).text_at(outcome.pc)
    assert outcome.hazards == []
    return outcome
