"""What stands in for Inductor on graphs with CUDA tensors. Graphs on the CPU still go to Inductor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator.patching import replace, update_importers


def _nodes(graph: GraphModule) -> list[Node]:
    return [node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]


def _uses_gpu(graph: object, inputs: Sequence[object]) -> bool:
    nodes = _nodes(graph) if isinstance(graph, GraphModule) else []
    values = [inputs, *(node.meta.get(key) for node in nodes for key in ("example_value", "val"))]
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in tree_leaves(values))


def _stream_index(node: Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def _uses_streams(graph: GraphModule) -> bool:
    return any(
        _stream_index(node) is not None
        or isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)
        or str(node.target).startswith("streams.")
        for node in _nodes(graph)
    )


class _OnItsStreams(Interpreter):
    """Dynamo turns `with torch.cuda.stream(...)` into a note on each node, which only Inductor reads."""

    def __init__(self, graph: GraphModule) -> None:
        # Freeing a tensor before the user's code would have could look like a missing record_stream.
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

        if (index := _stream_index(n)) is None or not n.op.startswith("call"):
            return super().run_node(n)
        with torch.cuda.stream(get_external_object_by_index(index)):
            return super().run_node(n)


def _compile(graph: GraphModule, inputs: Sequence[Any], captures: bool) -> Any:
    from torch._dynamo.backends.cudagraphs import cudagraphs
    from torch._dynamo.backends.debugging import aot_eager

    if _uses_streams(graph):  # AOTAutograd would move the graph's writes, and in torch 2.11 drop its waits.
        return lambda *args: _OnItsStreams(graph).run(*args)
    return (cudagraphs if captures else aot_eager)(graph, list(inputs))


def stand_in_for_inductor(compile_fx: ModuleType, runs_inductor: bool) -> None:
    from torch._inductor.virtualized import V

    inductor = compile_fx.compile_fx

    @functools.wraps(inductor)
    def compile_graph(model_: Any, example_inputs_: Sequence[object], *args: Any, **kwargs: Any) -> Any:
        if not _uses_gpu(model_, example_inputs_):
            return inductor(model_, example_inputs_, *args, **kwargs)
        options = kwargs.get("config_patches") or {}
        if V.aot_compilation is True:
            raise NotSimulated("AOTInductor")
        if runs_inductor:
            if options.get("cpp_wrapper", compile_fx.config.cpp_wrapper):
                raise NotSimulated("Inductor's C++ wrapper")
            return inductor(model_, example_inputs_, *args, **kwargs)
        if not compile_fx.graph_returns_tuple(model_):
            return compile_fx.make_graph_return_tuple(model_, example_inputs_, compile_graph)
        captures = options.get("triton.cudagraphs", compile_fx.config.triton.cudagraphs)
        return _compile(model_, example_inputs_, captures)

    replace(compile_fx, "compile_fx", compile_graph)
    update_importers()


def update_device_interface(interfaces: ModuleType) -> None:
    """Needed if Dynamo was imported first; it then holds torch's own classes."""
    interface = interfaces.CudaInterface
    interface.Stream, interface.Event = torch.cuda.Stream, torch.cuda.Event
    interface.get_raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    interface.exchange_device = staticmethod(torch.cuda._exchange_device)
    interface.maybe_exchange_device = staticmethod(torch.cuda._maybe_exchange_device)
