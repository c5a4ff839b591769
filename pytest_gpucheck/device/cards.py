"""The GPUs that can be simulated. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """The fields after `model` have the names of torch's device properties."""

    model: str
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int

    @property
    def capability(self) -> int:
        """Such as 80, for sm_80."""
        return self.major * 10 + self.minor


T4 = Card(
    "T4",
    "Simulated NVIDIA Tesla T4 (gpucheck)",
    major=7,
    minor=5,
    total_memory=15 << 30,
    multi_processor_count=40,
    max_threads_per_multi_processor=1024,
    shared_memory_per_block_optin=64 << 10,
    shared_memory_per_multiprocessor=64 << 10,
    L2_cache_size=4 << 20,
    clock_rate=1_590_000,
    memory_clock_rate=5_001_000,
    memory_bus_width=256,
)
A100 = Card(
    "A100",
    "Simulated NVIDIA A100 (gpucheck)",
    major=8,
    minor=0,
    total_memory=40 << 30,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=163 << 10,
    shared_memory_per_multiprocessor=164 << 10,
    L2_cache_size=40 << 20,
    clock_rate=1_410_000,
    memory_clock_rate=1_215_000,
    memory_bus_width=5120,
)
L4 = Card(
    "L4",
    "Simulated NVIDIA L4 (gpucheck)",
    major=8,
    minor=9,
    total_memory=22 << 30,
    multi_processor_count=58,
    max_threads_per_multi_processor=1536,
    shared_memory_per_block_optin=99 << 10,
    shared_memory_per_multiprocessor=100 << 10,
    L2_cache_size=48 << 20,
    clock_rate=2_040_000,
    memory_clock_rate=6_251_000,
    memory_bus_width=192,
)
CARDS = {card.model: card for card in (T4, A100, L4)}
