"""The table of torch's global state: how to read each switch, and how to set it.

It goes to `torch._C` directly, since tests mock the public functions, and some of those initialise CUDA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext

from pytest_gpucheck.checks.context.changes import Switch

_C: Any = torch._C
_SAVE_AND_RESTORE = "Save the old value and put it back in a finally block, or in a fixture after its yield."
_MONKEYPATCH = "In a test, use monkeypatch.setattr({}, {!r}, ...), which puts it back."
_CUDA = int(_C._autograd.DeviceType.CUDA)
_PRECISION_SETTERS = (
    "_set_fp32_precision_setter",
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_cudnn_allow_tf32",
    "_set_onednn_allow_tf32",
)


def _flag(
    name: str, getter: str, setter: str, fix: str = _SAVE_AND_RESTORE, **options: Any
) -> Iterator[Switch]:
    """Nothing if this torch does not have it."""
    if hasattr(_C, getter) and hasattr(_C, setter):
        set_values = getattr(_C, setter)

        def set_value(value: Any) -> None:
            set_values(*value) if isinstance(value, tuple) else set_values(value)

        yield Switch(name, getattr(_C, getter), set_value, (setter,), fix, **options)


def _precision(name: str, backend: str, operation: str) -> Switch:
    """The effective value: writing back `allow_tf32 = False` turns "none" into "ieee", which is the same."""
    read = _C._get_fp32_precision_getter

    def get() -> str:
        return "ieee" if (value := read(backend, operation)) == "none" else str(value)

    def set_precision(value: str) -> None:
        # The older interface keeps its own copy, and raises when it is read while the two disagree.
        if (backend, operation) == ("cuda", "matmul"):
            _C._set_cublas_allow_tf32(value == "tf32")
        elif (backend, operation) == ("cuda", "conv"):
            _C._set_cudnn_allow_tf32(value == "tf32")
        for choice in ("none", value):
            if get() != value:
                _C._set_fp32_precision_setter(backend, operation, choice)

    return Switch(
        f"the float32 precision of {name}", get, set_precision, _PRECISION_SETTERS, _SAVE_AND_RESTORE
    )


def _default_device() -> str:
    for index in reversed(range(_C._len_torch_function_stack())):
        if isinstance(mode := _C._get_function_stack_at(index), DeviceContext):
            return str(mode.device).removesuffix(":0")
    return str(_C._get_default_device())  # As set by `set_default_tensor_type`.


def _set_default_device(device: str) -> None:
    if _C._get_default_device() != "cpu":
        dtype = torch.get_default_dtype()
        _C._set_default_tensor_type(torch.FloatTensor)
        _C._set_default_dtype(dtype)
    torch.set_default_device(None if device == "cpu" else device)


def _leave_inference_mode(enabled: bool) -> None:
    """Only the guard that entered the mode can leave it, so a new one takes over, for good."""
    _guards.append(guard := _C._InferenceMode(enabled))
    guard.__enter__()


_guards: list[Any] = []


def _settings() -> Iterator[Switch]:
    yield _precision("every backend", "generic", "all")
    for name, backend, operation in (
        ("CUDA matmul", "cuda", "matmul"),
        ("cuDNN convolutions", "cuda", "conv"),
        ("cuDNN RNNs", "cuda", "rnn"),
        ("oneDNN matmul", "mkldnn", "matmul"),
        ("oneDNN convolutions", "mkldnn", "conv"),
        ("oneDNN RNNs", "mkldnn", "rnn"),
    ):
        yield _precision(name, backend, operation)
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
        fix = _MONKEYPATCH.format("torch.backends.cuda.matmul", f"allow_{name}")
        yield from _flag(f"allow_{name}", f"_get_cublas_allow_{name}", f"_set_cublas_allow_{name}", fix)
    for name in ("enabled", "benchmark", "deterministic"):
        fix = _MONKEYPATCH.format("torch.backends.cudnn", name)
        yield from _flag(f"cudnn.{name}", f"_get_cudnn_{name}", f"_set_cudnn_{name}", fix)
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        fix = "Choose the backend with `with torch.nn.attention.sdpa_kernel(...):`, which puts it back."
        yield from _flag(
            f"the {name} attention backend", f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}", fix
        )
    reduction = "math_sdp_allow_fp16_bf16_reduction"
    yield from _flag("reduced precision in math attention", f"_get_{reduction}", f"_set_{reduction}")
    yield Switch(
        "deterministic algorithms",
        lambda: (
            _C._get_deterministic_algorithms()
            and ("warn" if _C._get_deterministic_algorithms_warn_only() else True)
        ),
        lambda value: torch.use_deterministic_algorithms(bool(value), warn_only=value == "warn"),
        ("_set_deterministic_algorithms",),
        _SAVE_AND_RESTORE,
    )
    yield Switch(
        "the default device",
        _default_device,
        _set_default_device,
        ("_push_on_torch_function_stack", "_set_default_tensor_type"),
        "Use `with torch.device(...):`, or call torch.set_default_device(None) in a finally block.",
        per_thread=True,
    )
    dtype_setters = ("_set_default_dtype", "_set_default_tensor_type")
    yield Switch(
        "the default dtype", _C.get_default_dtype, _C._set_default_dtype, dtype_setters, _SAVE_AND_RESTORE
    )
    yield from _modes()


def _modes() -> Iterator[Switch]:
    def mode(
        name: str, get: Callable[[], Any], put: Callable[[Any], Any], manager: str, *setters: str
    ) -> Switch:
        fix = f"Use `with torch.{manager}:`, and finish or close any generator that yields inside it."
        return Switch(name, get, put, setters, fix, per_thread=True)

    inference = ("_InferenceMode.__enter__", "_InferenceMode.__exit__")
    yield mode(
        "inference mode", _C.is_inference_mode_enabled, _leave_inference_mode, "inference_mode()", *inference
    )
    yield mode(
        "grad mode", _C.is_grad_enabled, _C._set_grad_enabled, "no_grad()", "_set_grad_enabled", *inference
    )
    for device in ("cpu", "cuda"):
        for name, getter, setter, older in (
            ("autocast", "is_autocast_enabled", "set_autocast_enabled", "set_autocast_cpu_enabled"),
            (
                "the autocast dtype",
                "get_autocast_dtype",
                "set_autocast_dtype",
                f"set_autocast_{device.replace('cuda', 'gpu')}_dtype",
            ),
        ):
            get, put = (functools.partial(getattr(_C, function), device) for function in (getter, setter))
            yield mode(f"{name} on {device}", get, put, "autocast(...)", setter, older)
    yield Switch(
        "anomaly mode",
        _C.is_anomaly_enabled,
        lambda value: _C.set_anomaly_enabled(value, True),
        ("set_anomaly_enabled",),
        "Use `with torch.autograd.detect_anomaly():`.",
    )


def _process_group() -> Iterator[Switch]:
    """Other groups end with the default one, and so belong to whoever made that."""
    if torch.distributed.is_available():
        c10d = torch.distributed.distributed_c10d
        yield Switch(
            "the default process group",
            lambda: c10d._world.default_pg is not None,
            lambda exists: exists or c10d.destroy_process_group(),
            ("_distributed_c10d._set_global_rank",),
            "Call torch.distributed.destroy_process_group() in a finally block, or in a fixture after its "
            "yield. Until then, init_process_group() fails in every later test.",
            is_resource=True,
        )


def _cuda_state(devices: int) -> Iterator[Switch]:
    """Until CUDA is initialised, it is on device 0 and the default streams."""
    state, current_stream, current_device = vars(torch.cuda), _C._cuda_getCurrentStream, _C._cuda_getDevice
    stream_setters = ("_cuda_setStream", "_accelerator_setStream")
    yield from _flag("sync debug mode", "_cuda_get_sync_debug_mode", "_cuda_set_sync_debug_mode")

    def stream_on(device: int) -> int:
        return int(current_stream(device)[0]) if state["_initialized"] else 0

    def set_stream(device: int, stream: int) -> None:
        _C._cuda_setStream(stream_id=stream, device_index=device, device_type=_CUDA)

    for device in range(devices):
        yield Switch(
            f"the current stream of cuda:{device}",
            functools.partial(stream_on, device),
            functools.partial(set_stream, device),
            stream_setters,
            "Use `with torch.cuda.stream(stream):`, which switches back after an exception too.",
            "stream-leak",
            per_thread=True,
            show=lambda stream: "a side stream" if stream else "the default stream",
        )
    exchanges = [
        f"_{api}_{name}Device" for api in ("cuda", "accelerator") for name in ("exchange", "maybeExchange")
    ]
    yield Switch(  # Last, since setting a stream also selects its device.
        "the current device",
        lambda: current_device() if state["_initialized"] else 0,
        _C._cuda_setDevice,
        ("_cuda_setDevice", "_accelerator_setDeviceIndex", *exchanges, *stream_setters),
        "Use `with torch.cuda.device(index):`, or name the device, as in device='cuda:1'.",
        "device-leak",
        per_thread=True,
        show="cuda:{}".format,
    )


def all_switches(devices: int) -> list[Switch]:
    """In the order in which to restore them."""
    return [*_settings(), *_process_group(), *(_cuda_state(devices) if devices else ())]
