"""Installs the simulator's parts, and tests that torch has taken them up."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from types import ModuleType

import torch

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.cards import Card
from pytest_gpucheck.device.simulator import (
    attention,
    attention_kernels,
    comm,
    compiler,
    distributed,
    graph_trees,
    graphs,
    history,
    inductor,
    limits,
    memory,
    nvidia_smi,
    operators,
    patching,
    recurrent,
    runtime,
    sharing,
    streams,
)
from pytest_gpucheck.device.simulator.extensions import building, loading
from pytest_gpucheck.device.simulator.extensions import card as cudart_card
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import cuda
from pytest_gpucheck.instrument import exits
from pytest_gpucheck.instrument.build import cache_folder
from pytest_gpucheck.instrument.imports import ImportWatcher

_PARTS = (
    *(operators, attention, attention_kernels, recurrent, streams, memory, history),
    *(graphs, graph_trees, comm, sharing, limits),
)


def start(devices: int, card: Card, wants_inductor: bool) -> str:
    """Returns the words for the header."""
    if torch.version.hip:
        raise CannotStart("it does not work with torch's ROCm build.")
    if cuda.is_initialized():
        raise CannotStart("a plugin or conftest has already used the real GPU.")
    cudart_card.simulated = card
    native.install(devices, card.capability, card.total_memory, gaps.message(""))
    gaps.add_source(native.take_gaps)
    runs_inductor = wants_inductor and importlib.util.find_spec("triton") is not None
    try:
        runtime.install(devices, card)
        for part in _PARTS:
            part.install()
        for part in (runtime, *_PARTS):
            patching.hide_from_dynamo(part)
        distributed.install()
        loading.install()
        patching.update_importers()
        _self_test(devices)
        ImportWatcher(
            {
                "torch._dynamo.device_interface": compiler.update_device_interface,
                "torch._inductor.compile_fx": functools.partial(
                    compiler.stand_in_for_inductor, runs_inductor=runs_inductor
                ),
                "torch.nn.attention.bias": attention.keep_to_the_public_function,
                "torch.nested._internal.sdpa": attention.keep_to_the_public_function,
                "torch.utils.cpp_extension": building.install,
                "triton": _run_triton_on_the_engine,
                **(inductor.install() if runs_inductor else {}),
            }
        ).start()
    except Exception as error:
        raise CannotStart(f"it does not work with torch {torch.__version__} ({error!r}).") from error
    exits.register(native.drain_autograd_threads)
    memory_bytes = card.total_memory
    size = f"{memory_bytes / (1 << 30):g} GiB" if memory_bytes >= 1 << 30 else f"{memory_bytes >> 20} MiB"
    gpus = counted(devices, "simulated GPU")
    stand_in = "; aot_eager stands in for Inductor" + ", which needs Triton" * wants_inductor
    return f"{gpus} of {size} ({card.model}{'' if runs_inductor else stand_in})"


def offer_nvidia_smi(devices: int, card: Card) -> None:
    gpus = [
        nvidia_smi.idle_gpu(
            index, devices, gpu.name, gpu.uuid, f"{gpu.major}.{gpu.minor}", gpu.total_memory >> 20
        )
        for index, gpu in enumerate(runtime.properties_of(devices, card))
    ]
    with contextlib.suppress(OSError):  # With a read-only cache, a test that needs it is not checked.
        nvidia_smi.put_on_path(gpus, cache_folder())


def _run_triton_on_the_engine(module: ModuleType) -> None:
    """A Triton that we do not know must still import."""
    try:
        from pytest_gpucheck.device.simulator import triton

        triton.install()
    except Exception as error:
        version = getattr(module, "__version__", "of this version")
        if kernel := getattr(module, "JITFunction", None):
            kernel.run = patching.refusal(f"Triton {version} ({error!r})")


def _self_test(devices: int) -> None:
    """It leaves CUDA uninitialised, which tests can see."""
    if patching.C._accelerator_hooks_device_count() != devices or cuda.is_available() != bool(devices):
        raise RuntimeError("torch ignores the simulator's hooks")
    if devices and not native.kernels_work():
        raise RuntimeError("torch ignores the simulator's kernels")
