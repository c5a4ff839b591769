"""Triton's view of the device."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import GPUDriver
from triton.compiler.compiler import ASTSource

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.triton.launcher import Launcher


class Driver(GPUDriver):  # type: ignore[misc]
    launcher_cls = Launcher

    @property
    def utils(self) -> Driver:
        return self

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        major, minor = torch.cuda.get_device_capability()
        return GPUTarget("cuda", major * 10 + minor, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: int) -> dict[str, int]:
        properties: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
        }

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, device="cuda")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def map_python_to_cpp_type(self, name: str) -> str:
        raise NotSimulated("compiling Triton kernels ahead of time")

    def load_binary(self, *binary: object) -> tuple[object, None, int, int, int]:
        """The module, function, registers, spills and most threads. The launcher runs the PTX instead."""
        return object(), None, 32, 0, 1024

    def unload_module(self, module: object) -> None:
        pass


def install() -> None:
    drivers = triton.runtime.driver
    drivers._default = Driver()
    drivers.reset_active()
    hash_of_text = ASTSource.hash

    def hash_with_path(source: Any) -> str:
        """Triton's cache would otherwise give a copy of a kernel the first one's file name."""
        return hashlib.sha256(
            f"{hash_of_text(source)} {source.fn.fn.__code__.co_filename!a}".encode()
        ).hexdigest()

    ASTSource.hash = hash_with_path
