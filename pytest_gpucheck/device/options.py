"""The simulator's settings. Every pytest run loads this module."""

from __future__ import annotations

from typing import Any

from pytest_gpucheck.settings.settings import Setting, byte_size, one_of, unknown_name

MAX_SIMULATED_DEVICES = 8


def _byte_count(text: str | int) -> int | str:
    return text if text == "" else byte_size(least=1 << 20)(text)


def _model(text: str) -> str:
    from pytest_gpucheck.device.cards import CARDS

    if (model := text.strip().upper()) not in CARDS:
        raise ValueError(unknown_name("GPU", text, CARDS))
    return model


def _device_count(count: int) -> int:
    if not 1 <= count <= MAX_SIMULATED_DEVICES:
        raise ValueError(f"{count} is not between 1 and {MAX_SIMULATED_DEVICES}.")
    return count


SIM_DEVICES = Setting("gpucheck_sim_devices", "The number of simulated GPUs.", 2, "int", clean=_device_count)
SIM_GPU = Setting("gpucheck_sim_gpu", "The GPU to simulate: T4, A100 or L4.", "A100", clean=_model)
SIM_MEMORY: Setting[int | str] = Setting(
    "gpucheck_sim_memory", "The memory of each simulated GPU, if not the card's own.", "", clean=_byte_count
)
SIM_COMPILER = Setting(
    "gpucheck_sim_compiler",
    "What torch.compile runs on the simulator: aot_eager, or inductor, which is real but slower.",
    "aot_eager",
    clean=one_of("compiler", "aot_eager", "inductor"),
)
REAL_GPU: Setting[list[str]] = Setting(
    "gpucheck_real_gpu", "Node id patterns of tests to skip on the simulator, one per line.", [], "linelist"
)
SETTINGS: tuple[Setting[Any], ...] = (SIM_GPU, SIM_DEVICES, SIM_MEMORY, SIM_COMPILER, REAL_GPU)
