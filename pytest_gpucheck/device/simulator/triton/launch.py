"""A kernel stays a `JITFunction`, which Dynamo and `torch.library` need; only what it compiles to changes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from pytest_gpucheck.device.gaps import NotSimulated
from pytest_gpucheck.device.simulator import shadow
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import refusal
from pytest_gpucheck.device.unobserved import unobserved

_one_launch_at_a_time = threading.RLock()  # The interpreter's state is global.


def _python_function(kernel: Any) -> Any:
    """The interpreter knows no closures, and adds names to a kernel's globals, so it gets a copy of them."""
    if "_interpreted" not in vars(kernel):
        names = {**kernel.get_capture_scope(), "_gpucheck_tl": tl, "_gpucheck_core": tl.core}
        for name, value in names.items():
            if isinstance(value, FunctionType) and tl.core.is_builtin(value):  # Imported by name.
                names[name] = functools.partial(value, _semantic=interpreter.interpreter_semantic)
        source = kernel.fn
        copy = FunctionType(source.__code__, names, source.__name__, source.__defaults__, source.__closure__)
        copy.__annotations__ = source.__annotations__
        kernel._interpreted = interpreter.FunctionRewriter(copy).rewrite_ast()
    return kernel._interpreted


def _call_from_kernel(kernel: Any, *args: object, **kwargs: object) -> object:
    return _python_function(kernel)(*args, **kwargs)


def _bind_to_tensor(kernel: Any, owner: object, kind: object = None) -> object:
    return MethodType(kernel, owner) if isinstance(owner, tl.core.base_value) else kernel


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
    elif (base := getattr(value, "base", None)) is not None:  # A descriptor, or a reinterpreted tensor.
        yield from _tensors(base)


def _kernel_value(value: Any) -> Any:
    """A tensor becomes its address."""
    if isinstance(value, float):
        return tl.tensor(
            interpreter.TensorHandle(numpy.array([value], numpy.float32), tl.float32), tl.float32
        )
    return interpreter._implicit_cvt(value)


@contextlib.contextmanager
def _checking_addresses(extents: Sequence[tuple[int, int]]) -> Iterator[None]:
    """A stray pointer would otherwise crash the test process, or corrupt it."""

    def checked(access: Callable[..., Any], pointers_at: int, mask_at: int | None) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            pointers = args[pointers_at]
            if mask_at is not None:
                pointers, mask = numpy.broadcast_arrays(pointers, args[mask_at])
                pointers = pointers[mask.astype(bool)]
            if pointers.size:
                lowest, highest = int(pointers.min()), int(pointers.max())
                if not any(start <= lowest and highest < end for start, end in extents):
                    native.check_addresses(pointers.ravel().tolist())
            return access(*args)

        return run

    memory = interpreter._interpreter
    with mock.patch.multiple(
        memory,
        load=checked(memory.load, 0, 1),
        store=checked(memory.store, 0, 2),
        atomic_rmw=checked(memory.atomic_rmw, 1, 3),
        atomic_cas=checked(memory.atomic_cas, 0, None),
    ):
        yield


@contextlib.contextmanager
def _interpreting(extents: Sequence[tuple[int, int]]) -> Iterator[None]:
    with (
        _one_launch_at_a_time,
        unobserved(),
        numpy.errstate(all="ignore"),
        _checking_addresses(extents),
        mock.patch.object(JITFunction, "__call__", _call_from_kernel),
        mock.patch.object(JITFunction, "__get__", _bind_to_tensor, create=True),
    ):
        yield


class InterpretedKernel:
    """Takes the place of Triton's `CompiledKernel`."""

    n_regs, n_spills, n_max_threads = 32, 0, 1024
    function = packed_metadata = None

    def __init__(self, source: Any, options: Any) -> None:
        self._source = source
        self.name = source.__name__
        self.metadata = SimpleNamespace(**{**vars(options), "shared": 0, "name": self.name})

    @property
    def asm(self) -> dict[str, str]:
        raise NotSimulated("reading a Triton kernel's machine code")

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *args: object) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*args: object, stream: int | None = None) -> None:
            with torch.cuda.stream(None if stream is None else torch.cuda.ExternalStream(stream)):
                self._source[tuple(grid)](*args)

        return launch

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        arguments = rest[6:]  # After the stream, the function, two kinds of metadata and two hooks.
        for position, argument in enumerate(arguments):
            if any(
                tensor.is_cpu and tensor.numel() and not tensor.is_pinned() for tensor in _tensors(argument)
            ):
                raise ValueError(
                    f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
                )
        storages = [tensor.untyped_storage() for tensor in _tensors(arguments)]
        extents = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        grid = (int(x), int(y), int(z))
        function = _python_function(self._source)
        with _one_launch_at_a_time, contextlib.ExitStack() as stack:
            stack.callback(interpreter._patch_lang(function).restore)
            values = [
                argument if parameter.is_constexpr else _kernel_value(argument)
                for parameter, argument in zip(self._source.params, arguments, strict=True)
            ]
        names = self._source.arg_names

        def execute() -> None:
            with _interpreting(extents):
                interpreter.GridExecutor(function, names, grid)(*values)

        native.capture_call(execute, [storage._cdata for storage in storages])
        execute()
        for storage in storages:
            shadow.define_storage(storage)


def _compile(
    source: Any, key: object, signature: object, device: int, constants: Any, options: object, *rest: object
) -> InterpretedKernel:
    kernel = source.device_caches[device][0][key] = InterpretedKernel(source, options)
    return kernel


def _with_scalar_indices(patch_tensor: Callable[..., None]) -> Callable[..., None]:
    """Triton 3.6 calls int() on an array, which NumPy 2.4 refuses, in any loop with a run-time bound."""

    def patch(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch


def install() -> None:
    interpreter._patch_lang_tensor = _with_scalar_indices(interpreter._patch_lang_tensor)
    JITFunction._do_compile = _compile
    # The interpreter can address simulated memory, so it needs no copies, which would also synchronize.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None
    interpreter.InterpreterBuilder.create_inline_asm = refusal("inline assembly in Triton kernels")
    interpreter.InterpreterBuilder.create_extern_elementwise = refusal("external functions in Triton kernels")
