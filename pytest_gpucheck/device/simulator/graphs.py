"""The class under `torch.cuda.CUDAGraph` and `torch.accelerator.Graph`."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from pytest_gpucheck.device.simulator.holding.bridge import Bridge
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.memory import PoolId, new_pool_id
from pytest_gpucheck.device.simulator.patching import C, cuda, rebase, refusal, replace, replace_bindings

_CAPTURE_MODES = ("default", "global", "thread_local", "relaxed")


class GraphBase:
    """Its methods call no public method of the class, which a subclass or an observer may have wrapped."""

    _kernels: Any
    _pool_id: PoolId | None
    _has_graph_exec: bool

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        graph = super().__new__(cls)
        graph._kernels, graph._pool_id, graph._has_graph_exec = native.new_graph(), None, False
        return graph

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _CAPTURE_MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        chosen = pool if pool and any(pool) else new_pool_id()
        if Bridge.current:
            Bridge.current.finish_all()
        native.begin_graph(self._kernels, chosen)
        self._pool_id = chosen

    def capture_end_pre(self) -> None:
        if not native.end_graph(self._kernels):
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be captured "
                "on wrong device or stream.",
                stacklevel=2,
            )

    def capture_end(self) -> None:
        GraphBase.capture_end_pre(self)

    def capture_end_post(self) -> None:
        pass

    def instantiate(self) -> None:
        self._has_graph_exec = True

    def replay(self) -> None:
        native.replay_graph(self._kernels)

    def reset(self) -> None:
        native.reset_graph(self._kernels)
        self._pool_id, self._has_graph_exec = None, False

    def pool(self) -> PoolId:
        if self._pool_id is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool_id

    def pools(self) -> list[PoolId]:
        return [GraphBase.pool(self)]

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from whichever generator its capture used."""

    def enable_debug_mode(self) -> None:
        pass

    def _retain_pool(self, pool: PoolId) -> None:
        """A graph already holds all memory that it touches."""

    def _get_rng_state_buffers(self) -> list[torch.Tensor]:
        return []

    debug_dump = raw_cuda_graph = raw_cuda_graph_exec = set_raw_cuda_graph_exec = refusal(
        "raw CUDA graph handles"
    )
    get_currently_capturing_graph = staticmethod(refusal("conditional nodes of CUDA graphs"))


def install() -> None:
    replace(C, "_CUDAGraph", GraphBase)
    rebase(cuda.graphs, "CUDAGraph", GraphBase)
    if hasattr(torch.accelerator, "Graph"):
        rebase(torch.accelerator.graphs, "Graph", GraphBase)
    replace_bindings(
        {
            "_cuda_isCurrentStreamCapturing": lambda: native.is_capturing(),
            "_graph_pool_handle": lambda: new_pool_id(),
        }
    )
