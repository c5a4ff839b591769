"""Wraps the places where torch computes with symbolic sizes, decides on them, and installs guards."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode

from pytest_gpucheck.checks.guards.graphs import Graph
from pytest_gpucheck.checks.guards.obligation import Obligation
from pytest_gpucheck.checks.guards.recording import compiled, exported, places
from pytest_gpucheck.checks.guards.recording.trace import SHADOW, SYMBOLIC, Trace
from pytest_gpucheck.checks.guards.terms import MATH_FUNCTIONS, Unsupported
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

# What each method of SymNode means.
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "mod", "lshift", "rshift")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"sym_{name}": name for name in ("min", "max")},
    **{f"bitwise_{name}": f"bit{name}" for name in ("and", "or", "xor")},
    "int_floordiv": "floordiv",
    "int_truediv": "truediv",
    "float_truediv": "truediv",
    "pow_by_natural": "pow",
    "float_pow": "pow",
    "and_": "and",
    "or_": "or",
}
_OTHERS = {
    **{name: name for name in ("abs", "neg", "round", "floor", "ceil", "trunc", "is_integer")},
    **{f"sym_{name}": name for name in (*MATH_FUNCTIONS, "not", "ite")},
    "pos": "same",
    "sym_float": "to_float",
    "sym_int": "trunc",
}


def _describe(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return f"unsupported: {error}"
    return f"a fault in gpucheck's guard recorder, not in the test: {error!r}"


def _cache_hits() -> int:
    counters = sys.modules["torch._dynamo.utils"].counters
    kinds = (("aot_autograd", "autograd_cache_hit"), ("inductor", "fxgraph_cache_hit"))
    return sum(counters[group][name] for group, name in kinds if group in counters)


class Hooks:
    """Each `watch_` method is given a module of torch, and raises AttributeError if it lacks a name."""

    def __init__(self, deliver: Callable[[Graph], None], complain: Callable[[str], None]) -> None:
        self._deliver = deliver
        self._complain = complain
        self._traces: weakref.WeakKeyDictionary[Any, Trace] = weakref.WeakKeyDictionary()
        self._patches = Patches()
        self._shapes: Any = None
        self._latest: tuple[Any, Trace | None] = None, None

    def close(self) -> None:
        self._patches.close()

    def watch_shapes(self, shapes: Any) -> None:
        self._shapes = shapes
        setattr(SymNode, SHADOW, None)  # It stays: another recorder may be running.
        _hide_from_dynamo(self._trace, Trace.shadow_of, Trace.operation)
        for method, operation in (_BINARY | ({"xor": "ne"} if hasattr(SymNode, "xor") else {})).items():
            self._after_binary(method, operation)
        for method, operation in _OTHERS.items():
            self._after(SymNode, method, self._observer_of(operation))
        self._after(SymNode, "sym_sum", self._summed)
        # These are rewritten before any SymNode sees them.
        self._after(torch.SymInt, "__round__", self._rounded)
        for number in (torch.SymInt, torch.SymFloat):
            self._after(number, "__floordiv__", self._floor_divided)
            self._after(number, "__rfloordiv__", lambda result, b, a: self._floor_divided(result, a, b))

        for kind in ("int", "float", "bool"):
            self._after(shapes.ShapeEnv, f"create_unbacked_sym{kind}", self._read_from_data)
        self._after_decision(shapes.ShapeEnv, "evaluate_sym_node", 1, self._evaluated)
        self._after_decision(SymNode, "expect_true", 0, self._decided)
        self._after(shapes.ShapeEnv, "_check_frozen", self._guarded_late)
        self._after(shapes, "_static_eval_sym_bool", self._known_statically)
        for method in ("maybe_as_int", "maybe_as_float", "maybe_as_bool"):
            self._after_if_known(method)
        self._patches.replace(FakeTensorMode, "dispatch", places.sharing_one_place(FakeTensorMode.dispatch))

    def watch_graphs(self, output_graph: Any) -> None:
        original = output_graph.OutputGraph.call_user_compiler

        def call_user_compiler(graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if graph.shape_env.var_to_range and not graph.export:
                    trace = self._trace(graph.shape_env)
                    trace.cache_hits = _cache_hits()
                    with torch._C.DisableTorchFunction():
                        trace.note_results(module, "example_value")
            except Exception as error:
                self._complain(_describe(error))
            return original(graph, module, *args, **kwargs)

        self._patches.replace(output_graph.OutputGraph, "call_user_compiler", call_user_compiler)

    def watch_guards(self, guards: Any) -> None:
        self._after(guards.CheckFunctionManager, "compile_check_fn", self._compiled)

    def watch_export(self, tracing: Any) -> None:
        self._after(tracing, "_export", self._exported)

    def watch_inductor(self, sizevars: Any) -> None:
        for method in ("statically_known_true", "expect_true"):
            self._after(sizevars.SizeVarAllocator, method, self._inductor_knew)
        self._after(sizevars.SizeVarAllocator, "evaluate_expr", self._inductor_evaluated)

    def _after(self, owner: Any, name: str, observe: Callable[..., Any]) -> None:
        """Calls `observe(result, *arguments)` afterwards. What it returns, if anything, is the result."""
        original = getattr(owner, name)
        _hide_from_dynamo(observe)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            try:
                replacement = observe(result, *args, **kwargs)
            except Exception as error:
                self._complain(_describe(error))
                return result
            return result if replacement is None else replacement

        self._patches.replace(owner, name, wrapper)

    # The next three run tens of thousands of times in a compile, mostly for what they have seen before.
    # They then make no call of their own.

    def _after_binary(self, name: str, operation: str) -> None:
        original = getattr(SymNode, name)

        def wrapper(left: Any, other: Any) -> Any:
            result = original(left, other)
            # Under proxy tracing an operation runs twice, nested, and may return one of its operands.
            if getattr(result, SHADOW, True) is not None or result is left or result is other:
                return result
            try:
                if (env := result.shape_env) is not None and result.constant is None:
                    latest_env, trace = self._latest
                    if trace is None or latest_env() is not env:
                        trace = self._trace(env)
                    right = getattr(other, SHADOW, None)
                    if right is None and type(other) is SymNode and type(other.constant) is int:
                        right = trace.integers.get(other.constant)
                    meaning = (
                        operation,
                        left._gpucheck_shadow or trace.shadow_of(left),
                        right or trace.shadow_of(other),
                    )
                    result._gpucheck_shadow = trace.operations.get(meaning) or trace.operation(
                        meaning, result._expr
                    )
            except Exception as error:
                self._complain(_describe(error))
            return result

        self._patches.replace(SymNode, name, wrapper)

    def _after_decision(self, owner: Any, name: str, node_at: int, observe: Callable[..., None]) -> None:
        original = getattr(owner, name)
        _hide_from_dynamo(observe)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            outcome = original(*args, **kwargs)
            try:
                shadow = args[node_at]._gpucheck_shadow
                if shadow is None or (shadow.outcome is not outcome and shadow.truth is not outcome):
                    observe(outcome, *args, **kwargs)
            except Exception as error:
                self._complain(_describe(error))
            return outcome

        self._patches.replace(owner, name, wrapper)

    def _after_if_known(self, name: str) -> None:
        original = getattr(SymNode, name)
        _hide_from_dynamo(self._decided)

        def wrapper(node: Any) -> Any:
            result = original(node)
            if result is not None and node.constant is None:
                try:
                    if node._gpucheck_shadow is None or node._gpucheck_shadow.truth is not result:
                        self._decided(result, node)
                except Exception as error:
                    self._complain(_describe(error))
            return result

        self._patches.replace(SymNode, name, wrapper)

    def _trace(self, env: Any) -> Trace:
        latest_env, trace = self._latest
        if trace is not None and latest_env() is env:
            return trace
        if (trace := self._traces.get(env)) is None:
            trace = self._traces[env] = Trace()
            # Torch takes the first frame outside these files for the user's, in messages and for asserts.
            self._shapes.uninteresting_files().update((__file__, places.__file__))
        self._latest = weakref.ref(env), trace
        return trace

    def _finished_trace(self, env: Any) -> Trace:
        self._latest = None, None
        return self._traces.pop(env, None) or Trace()

    def _observer_of(self, operation: str) -> Callable[..., None]:
        def observe(result: Any, *operands: Any, **options: Any) -> None:
            self._computed(operation, result, (*operands, *options.values()))

        return observe

    def _computed(self, operation: str, node: Any, operands: Sequence[Any]) -> None:
        if getattr(node, SHADOW, True) is not None or node in operands:
            return
        if node.shape_env is not None and node.constant is None:
            trace = self._trace(node.shape_env)
            shadows = [trace.shadow_of(operand) for operand in operands if operand is not None]
            node._gpucheck_shadow = trace.operation((operation, *shadows), node._expr)

    def _summed(self, result: Any, _: Any, args: Sequence[Any]) -> None:
        self._computed("sum", result, args)

    def _rewritten(self, operation: str, result: Any, *operands: Any) -> None:
        trace = self._trace(result.node.shape_env)
        shadows = [trace.shadow_of(o.node if isinstance(o, SYMBOLIC) else o) for o in operands]
        result.node._gpucheck_shadow = trace.operation((operation, *shadows), result.node._expr)

    def _floor_divided(self, result: Any, dividend: Any, divisor: Any) -> None:
        if isinstance(result, torch.SymFloat):
            self._rewritten("floordiv", result, dividend, divisor)

    def _rounded(self, result: Any, number: Any, ndigits: Any = None) -> Any:
        if type(ndigits) is not int or ndigits >= 0 or type(getattr(result, "node", None)) is not SymNode:
            return None
        if result is number:  # Two meanings need two nodes. In a graph, both stay the same value.
            result = torch.SymInt(number.node.with_shape_env(number.node.shape_env))
            mode = sys.modules["torch.fx.experimental.proxy_tensor"].get_proxy_mode()
            if mode and number in mode.tracer.symnode_tracker:
                mode.tracer.symnode_tracker[result] = mode.tracer.symnode_tracker[number]
        self._rewritten("round", result, number, ndigits)
        return result

    def _read_from_data(self, value: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        self._trace(env).from_data.update(
            dict.fromkeys(value.node._expr.free_symbols, places.current_place())
        )

    def _decided(self, outcome: Any, node: Any, *location: Any, **named: Any) -> None:
        env = node.shape_env
        if node.constant is None and env is not None:
            trace = self._trace(env)
            shadow, truth = trace.shadow_of(node), node.pytype(outcome)
            if trace.decide(shadow, truth, node._expr, env):
                shadow.truth = truth
                if outcome is not truth:
                    shadow.outcome = outcome

    def _evaluated(self, outcome: Any, env: Any, node: Any, *args: Any, **kwargs: Any) -> None:
        # With no hint, `guard_or_false` and its kin may answer by default, which promises nothing.
        by_default = any(args) or kwargs.get("size_oblivious") or _is_fallback(outcome, kwargs)
        if isinstance(outcome, SYMBOLIC) or (node.hint is None and by_default):
            return
        self._decided(outcome, node)

    def _guarded_late(self, _: None, env: Any, *args: Any, **kwargs: Any) -> None:
        if env.frozen:  # As for a backward graph, which is lowered at the first backward pass.
            self._complain("torch took a decision on a size after it had fixed the guards, and added none")

    def _known_statically(self, outcome: bool | None, value: Any) -> None:
        if outcome is None:
            return
        # `statically_known_true` promises something only when it finds the value true, and so on.
        caller = sys._getframe(2)
        if caller.f_code.co_name == "_guard_or":
            by_default = caller.f_locals["default"] == outcome
        else:
            by_default = caller.f_code.co_name == f"statically_known_{not outcome}".lower()
        if not by_default:
            self._decided(outcome, value.node)

    def _inductor_knew(self, outcome: Any, sizes: Any, expr: Any) -> None:
        if outcome:
            self._inductor_decided(True, sizes.shape_env, expr)

    def _inductor_evaluated(self, outcome: Any, sizes: Any, left: Any, *args: Any, **kwargs: Any) -> None:
        env = sizes.shape_env
        has_hint = getattr(left, "free_symbols", set()) <= env.backed_var_to_val.keys()
        if has_hint or not (args or kwargs.get("size_oblivious") or _is_fallback(outcome, kwargs)):
            is_number = getattr(outcome, "is_Integer", False)
            if is_number or outcome in (True, False):
                self._inductor_decided(int(outcome) if is_number else bool(outcome), env, left)

    def _inductor_decided(self, outcome: bool | int, env: Any, expression: Any) -> None:
        symbols = getattr(expression, "free_symbols", None)
        # Other symbols are Inductor's own, such as loop counters.
        if symbols and symbols <= env.var_to_range.keys() and not env.frozen:
            trace = self._trace(env)
            trace.decide(trace.leaf(expression), outcome, expression, env)

    def _compiled(self, _: None, manager: Any, builder: Any, guards: Sequence[Any], *rest: Any) -> None:
        output = manager.output_graph
        env = getattr(output, "shape_env", None)
        if env is None and any(guard.create_fn_name() == "SHAPE_ENV" and guard.code_list for guard in guards):
            self._complain("a dynamic graph was loaded with its guards, so its tracing was not seen")
        if env is None or output.export:  # The latter is a stage of an export.
            return
        code = builder.f_code
        home = places.user_frames(((code.co_filename, code.co_firstlineno, code.co_name),))
        graph = Graph("compile", code, [*home, *places.current_stack()], importer=places.outermost_file())
        trace = self._finished_trace(env)
        shape_guards = [guard for guard in guards if guard.create_fn_name() == "SHAPE_ENV"]
        graph.inputs = functools.partial(compiled.inputs_of, env)
        if env.var_to_range and not shape_guards:
            graph.unchecked = "guard_filter_fn removed the shape guards"
        elif env.var_to_range:
            texts = [text for guard in shape_guards for text in guard.code_list or ()]
            graph.obligation = self._built(graph, compiled.obligation_of, env, trace, texts, graph.stack)
            graph.from_cache = bool(trace.computed or trace.decisions) and _cache_hits() > trace.cache_hits
            if torch._dynamo.config.enable_cpp_symbolic_shape_guards:
                graph.unchecked = "the guards are enforced in C++, and only their Python text is proved"
        self._deliver(graph)

    def _exported(self, program: Any, *args: Any, **kwargs: Any) -> None:
        graph = Graph("export", None, places.current_stack(), importer=places.outermost_file())
        env = exported.shape_env_of(program)
        if env is not None and env.var_to_range:
            trace = self._finished_trace(env)
            graph.obligation = self._built(graph, exported.obligation_of, program, env, trace, graph.stack)
        self._deliver(graph)

    def _built(self, graph: Graph, build: Callable[..., Obligation], *arguments: Any) -> Obligation | None:
        try:
            return build(*arguments)
        except Exception as error:
            graph.unchecked = _describe(error)
            return None


def _is_fallback(outcome: Any, options: dict[str, Any]) -> bool:
    fallback = options.get("fallback_value")
    return fallback is not None and bool(outcome) == fallback


def _hide_from_dynamo(*functions: Any) -> None:
    for function in functions:
        never_compiled(getattr(function, "__func__", function), callees=True)
