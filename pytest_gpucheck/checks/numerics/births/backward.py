"""Judges a backward pass: whether it starts from a finite loss, and which births reach a gradient."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pytest_gpucheck.checks.numerics.births import native
from pytest_gpucheck.checks.numerics.births.calls import Call, Operand
from pytest_gpucheck.checks.numerics.births.ledger import Birth, Ledger
from pytest_gpucheck.checks.numerics.births.places import Places, is_made_by_grad_scaler
from pytest_gpucheck.checks.numerics.births.wording import Place
from pytest_gpucheck.instrument.patches import Patches

_AccumulateGrad: Any = vars(torch._C._functions)["AccumulateGrad"]
Guard = Callable[..., Any]  # Calls a function, and keeps its faults from the test.


@dataclass(eq=False)
class Pass:
    ledger: Ledger
    place: Place
    consequence: Birth | None  # What gradients carry if the loss is not finite.
    creates_graph: bool
    is_nested: bool  # Run by a node of another pass, as reentrant checkpointing does.
    leaves: list[torch.Tensor] = field(default_factory=list)
    hooks: list[Any] = field(default_factory=list)
    is_scaled: bool = False  # By a GradScaler.

    def keep(self, gradient: Operand, what: str) -> None:
        self.ledger.keep_gradient(gradient, what, self.place, on_trial=self.is_scaled)


class Backward:
    def __init__(self, places: Places, guard: Guard) -> None:
        self._places = places
        self._guard = guard
        self._passes: list[Pass] = []

    def watch(self, ledger: Ledger, patches: Patches) -> None:
        def run_backward(
            run: Any, roots: Any, gradients: Any, keep: bool, creates_graph: bool, *rest: Any, **named: Any
        ) -> Any:
            __tracebackhide__ = True
            current = self._guard(self._begin, ledger, roots, gradients, creates_graph)
            result = None
            try:
                result = run(roots, gradients, keep, creates_graph, *rest, **named)
            finally:
                if current:
                    self._guard(self._end, current, result)
            return result

        patches.wrap(torch.autograd, "_engine_run_backward", run_backward)

    def judge(self, call: Call, node: Any, ledger: Ledger) -> None:
        """An operator that ran inside `node`."""
        if not self._passes:
            ledger.unjudged.add("NaN or Inf appeared in a backward pass whose start we did not see")
            ledger.follow(call, Birth(None, backward=True))
            return
        current = self._passes[-1]
        if current.consequence:
            ledger.follow(call, current.consequence)
        elif isinstance(node, _AccumulateGrad):
            if not current.is_nested:  # An optimizer that steps in a hook leaves no `.grad` for later.
                for operand in call.read:
                    current.keep(operand, "a .grad")
            ledger.forward(call, lambda: self._places.of_running_code(call, current.place))
        elif current.creates_graph or not torch.is_grad_enabled():  # Else a checkpoint repeats its forward.
            self._judge_in_node(call, node, current)

    def _judge_in_node(self, call: Call, node: Any, current: Pass) -> None:
        step = (torch._C._current_graph_task_id(), node.name(), node._sequence_nr())
        current.ledger.backward(call, lambda: self._places.of_node(node, step, call, current.place), step)

    def _begin(
        self, ledger: Ledger, roots: Sequence[Any], gradients: Any, creates_graph: bool
    ) -> Pass | None:
        if torch.compiler.is_compiling():
            return None
        if is_nested := bool(self._passes) and torch._C._current_autograd_node() is not None:
            place, consequence = self._passes[-1].place, self._passes[-1].consequence
        else:
            place = self._places.of_running_code()
            consequence = ledger.start_backward(native.operands_in([roots, gradients]), place)
        current = Pass(ledger, place, consequence, creates_graph, is_nested)
        if not consequence:
            self._survey(roots, current)
        self._passes.append(current)
        native.module().count_backward(1)
        return current

    def _survey(self, roots: Sequence[Any], current: Pass) -> None:
        # Compiled autograd would trace a hook into its graph.
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        may_hook = not getattr(compiler, "compiled_autograd_enabled", False)
        with torch._C.DisableTorchFunction():
            pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        outer_is_scaled = current.is_nested and self._passes[-1].is_scaled
        current.is_scaled = outer_is_scaled or any(node and is_made_by_grad_scaler(node) for node in pending)
        seen = {None, *pending}
        while pending:
            if (node := pending.pop()) is None:
                continue
            if isinstance(node, _AccumulateGrad):
                current.leaves.append(node.variable)
            elif may_hook and isinstance(node, torch.autograd.function.BackwardCFunction):
                current.hooks.append(
                    node.register_hook(functools.partial(self._guard, self._after_function, current))
                )
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    pending.append(following)

    def _after_function(self, current: Pass, outgoing: Any, incoming: Any) -> None:
        """A custom Function or compiled graph may use raw kernels, so its results are judged as a whole."""
        made = native.operands_in(outgoing)
        if unexplained := tuple(x for x in made if x.kinds and not current.ledger.carried([x])):
            node = torch._C._current_autograd_node()
            inputs = tuple(replace(x, name="gradient") for x in native.operands_in(incoming))
            self._judge_in_node(Call("a kernel", inputs, unexplained), node, current)

    def _end(self, current: Pass, result: Any) -> None:
        self._passes.remove(current)
        native.module().count_backward(-1)
        for hook in current.hooks:
            hook.remove()
        ledger = current.ledger
        if not ledger.has_open_gradients():
            return
        # In a nested pass, other leaves are activations, whose gradients go on to the outer pass.
        leaves = [x for x in current.leaves if not current.is_nested or isinstance(x, torch.nn.Parameter)]
        for gradient in native.operands_in([leaf.grad for leaf in leaves]):
            current.keep(gradient, "a .grad")
        if not current.is_nested:
            for gradient in native.operands_in(result):
                current.keep(gradient, "a result of autograd.grad")
            if not self._passes:
                ledger.end_backward()
