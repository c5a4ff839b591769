"""Connects the native screen to the ledger of the running test."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from pytest_gpucheck.api.check import CannotStart, Check, Run
from pytest_gpucheck.api.findings import Location, Result, Unchecked
from pytest_gpucheck.checks.numerics.births import native, operators
from pytest_gpucheck.checks.numerics.births.backward import Backward
from pytest_gpucheck.checks.numerics.births.calls import Call, Kinds, Operand, union
from pytest_gpucheck.checks.numerics.births.compiled import CompiledRegions, Region
from pytest_gpucheck.checks.numerics.births.kernels import Kernels
from pytest_gpucheck.checks.numerics.births.ledger import Failure, Ledger
from pytest_gpucheck.checks.numerics.births.places import (
    AMP,
    MODULE_CALL,
    Places,
    caller,
    will_inspect_numbers,
)
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.tap import composites
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.build import torch_folder
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

_PRINTING = str(torch_folder() / "_tensor_str.py")
_DISTRIBUTIONS = str(torch_folder() / "distributions")
_COMPARISON = str(torch_folder() / "testing" / "_comparison.py")
_NON_FINITE_WORD = re.compile(r"\b(nans?|infs?|(non-?|not )finite)\b", re.IGNORECASE)


class Screen:
    def __init__(self, check: Check) -> None:
        self._check, run = check, check.run
        self.ledger = Ledger()
        self._simulated = run.device == "sim"
        self._places = Places(run.sources)
        self._backward = Backward(self._places, self._guard)
        self._lock = threading.RLock()
        self._gpu_reads = threading.local()
        self.regions = CompiledRegions(self._guard, self._on_region)
        callbacks = (self._on_call, self._on_gpu_read, self._on_fault)
        composites.report_all()
        native.module().install(
            operators.native_traits(), self._simulated, MODULE_CALL, _test_call(run), *callbacks
        )
        self._test_itself()
        self._patches = Patches()
        self._patches.after_import(
            "torch._dynamo.output_graph",
            lambda found: self._patches.wrap(
                found.OutputGraph, "install_global_unsafe", self.regions.install_global
            ),
        )
        if self._simulated:
            self._patches.enter_context(subscribe(check, Kernels(self._on_kernel)))
        else:
            self._patches.after_import(
                "triton.runtime.jit", lambda found: self._patches.wrap(found.JITFunction, "run", self._launch)
            )
        for graph_class in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
            self._patches.wrap(graph_class, "replay", self._replay)

    def close(self) -> None:
        self._patches.close()

    def take_results(self, errors: Sequence[BaseException]) -> Iterator[Result]:
        """`errors`: how the test has failed by itself."""
        with self._lock:
            yield from list(self.ledger.take_findings(self._failure(errors) if errors else None))
        reasons, self.ledger.unjudged = self.ledger.unjudged, set()
        yield from map(Unchecked, [*sorted(reasons), *self._patches.failures])

    def overflowed(self, tensor: torch.Tensor) -> bool:
        births = self.ledger.carried(native.operands_in(tensor))
        return any(birth.finding and birth.finding.rule == "overflow" and birth.counts for birth in births)

    @contextlib.contextmanager
    def watching(self, line_of_test: Callable[[], Location]) -> Iterator[None]:
        self.ledger, self._places.line_of_test = Ledger(), line_of_test
        with Patches() as patches:
            self._backward.watch(self.ledger, patches)
            native.module().watch(True)
            self.regions.enabled = True
            try:
                yield
            finally:
                self.regions.enabled = False
                native.module().watch(False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        native.module().pause(1)
        try:
            yield
        finally:
            native.module().pause(-1)

    def _test_itself(self) -> None:
        """A torch that has changed under us must not pass every test in silence."""
        with self.watching(lambda: Location("", 0)), unobserved(), torch.inference_mode():
            torch.zeros(1, device="cpu").div(0)
        if [finding.rule for finding in self.ledger.take_findings(None)] != ["nan"]:
            raise CannotStart(f"with torch {torch.__version__} it does not see 0 / 0. Upgrade gpucheck.")

    def _failure(self, errors: Sequence[BaseException]) -> Failure:
        lines = {
            (self._places.sources.relative(frame.f_code.co_filename), line)
            for error in errors
            for frame, line in traceback.walk_tb(error.__traceback__)
        }
        texts = [text for error in errors for text in error.args if isinstance(text, str)]
        return Failure(frozenset(lines), any(map(_NON_FINITE_WORD.search, texts)))

    def _guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            return self._check.run.guarded(self._check, function, *arguments)

    def _on_fault(self, message: bytes) -> None:
        cause = message.decode(errors="replace").partition("\n")[0]
        self._check.run.not_checked(self._check, f"a fault in gpucheck's screen, not in the test: {cause}")

    def _on_call(self, name: str, inputs: list[Any], outputs: list[Any], numbers: list[Any]) -> None:
        self._guard(self._judge, name, inputs, outputs, numbers)

    def _judge(self, name: str, inputs: list[Any], outputs: list[Any], numbers: list[Any]) -> None:
        whole = Call(
            name, tuple(map(native.operand, inputs)), tuple(map(native.operand, outputs)), tuple(numbers)
        )
        frame = caller()
        if self._is_dry_run(whole) or (frame and self._is_bystander(whole, frame.f_code)):
            return
        node = torch._C._current_autograd_node()
        for call in whole.parts():
            if node is not None:
                self._backward.judge(call, node, self.ledger)
            elif call.operation in operators.TO_PYTHON:
                if will_inspect_numbers(frame):
                    self.ledger.inspect(self.ledger.carried(call.read), self._places.of_running_code())
            else:
                self.ledger.forward(call, functools.partial(self._places.of_running_code, call))

    def _is_bystander(self, call: Call, code: CodeType) -> bool:
        """Code of torch's own that makes or reads non-finite values on purpose."""
        filename = code.co_filename
        if filename == _COMPARISON:  # The text of a failure divides by the expected value.
            return not operators.is_inspection(call)
        is_moment = filename.startswith(_DISTRIBUTIONS) and code.co_name in ("mean", "variance", "mode")
        # Until it rectifies, RAdam divides by zero, and then takes the reciprocal.
        is_unrectified = code.co_name == "_multi_tensor_radam" and call.name == "aten::_foreach_div_"
        if is_moment or is_unrectified or filename.startswith(AMP):
            return not self.ledger.carried(call.read)
        return filename == _PRINTING

    def _on_region(self, region: Region, inputs: list[Operand], outputs: list[Operand]) -> None:
        if torch._C._current_autograd_node() is None and not self._is_dry_run(Call("", (), tuple(outputs))):
            region.judge(inputs, outputs, self.ledger, self._places.of_running_code)

    def _on_kernel(self, call: Call) -> None:
        with self._lock:
            if not self.regions.enabled or native.module().pause(0) or self._is_dry_run(call):
                return
            if (node := torch._C._current_autograd_node()) is not None:
                self._backward.judge(call, node, self.ledger)
            else:
                self.ledger.forward(call, self._places.of_running_code)

    def _is_dry_run(self, call: Call) -> bool:
        """The compiler folds constants and tunes kernels on junk, and a capture computes nothing."""
        on_device = any(operand.device != "cpu" for operand in call.outputs)
        return torch.compiler.is_compiling() or (self._simulated and on_device and self._is_capturing())

    def _is_capturing(self) -> bool:
        return bool(torch._C._cuda_isCurrentStreamCapturing())

    def _replay(self, original: Any, graph: Any) -> None:
        __tracebackhide__ = True
        self.ledger.unjudged.add("the operators in a CUDA graph are not screened for NaN and Inf")
        with self.paused():
            original(graph)

    def _launch(self, original: Any, kernel: Any, *arguments: Any, **named: Any) -> Any:
        """A Triton kernel on a real GPU bypasses the dispatcher."""
        __tracebackhide__ = True
        values = [*arguments, *named.values()]
        before = self._guard(native.operands_in, values) if self.regions.enabled else None
        result = original(kernel, *arguments, **named)
        if before:
            self._guard(self._after_launch, before, values)
        return result

    def _after_launch(self, before: list[Operand], values: list[Any]) -> None:
        """It is no finding, since we know neither what the kernel left unwritten nor what it meant."""
        given = union(old.kinds for old in before if not old.uninitialised)
        after = native.operands_in(values)
        made = union(new.kinds for new in after if not new.uninitialised) & ~(given | Kinds.MINUS_INF)
        if made and not self._is_dry_run(Call("", (), tuple(after))):
            where = self._places.of_running_code().location
            self.ledger.unjudged.add(
                f"the Triton kernel at {where} left NaN or Inf, and is not screened inside"
            )

    def _on_gpu_read(self, begins: bool) -> bool:
        """Brackets each read of a real GPU, and says whether it may happen."""
        return bool(self._check.run.guarded(self._check, self._bracket_gpu_read, begins))

    def _bracket_gpu_read(self, begins: bool) -> bool:
        open_reads = vars(self._gpu_reads).setdefault("open", [])
        if not begins:
            open_reads.pop().close()
            return True
        open_reads.append(undo := contextlib.ExitStack())
        undo.enter_context(unobserved())
        if mode := torch._C._cuda_get_sync_debug_mode():
            torch._C._cuda_set_sync_debug_mode(0)
            undo.callback(torch._C._cuda_set_sync_debug_mode, mode)
        return not self._is_capturing()


def _test_call(run: Run) -> CodeType | None:
    if not run.config:
        return None
    from _pytest.python import pytest_pyfunc_call

    return pytest_pyfunc_call.__code__


for _entry in (Screen._guard, Screen._on_call, Screen._on_fault, Screen._on_gpu_read):
    never_compiled(_entry, callees=True)
