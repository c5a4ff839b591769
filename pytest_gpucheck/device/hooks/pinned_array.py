"""A NumPy view of pinned memory that reports its reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pytest_gpucheck.device.events import READ, READ_SOME, WRITE, WRITE_SOME

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap import Tap

Array = np.ndarray[Any, Any]

# What NumPy's functions do with their first argument, where it is not a read.
_FIRST_ARGUMENT: dict[str, int | None] = {
    "copyto": WRITE,
    **dict.fromkeys(("put", "putmask", "place", "put_along_axis", "fill_diagonal"), WRITE_SOME),
    **dict.fromkeys(("take", "take_along_axis", "compress"), READ_SOME),
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size"), None),
}
_ONLY_INSPECT = ("shares_memory", "may_share_memory", "result_type", "can_cast", "iscomplexobj", "isrealobj")
_METHODS = {
    READ: "all any argmax argmin argsort astype copy dot flatten item nonzero repeat tobytes tofile tolist "
    "__bool__ __copy__ __deepcopy__ __float__ __index__ __int__ __reduce_ex__ __repr__ __str__",
    WRITE: "fill partition sort",
    READ_SOME: "take compress",
    WRITE_SOME: "put",
}


def touch(tap: Tap, kind: int, name: str, array: Array) -> None:
    if array.size:
        pairs = list(zip(array.shape, array.strides, strict=True))
        lowest = array.ctypes.data + sum((size - 1) * stride for size, stride in pairs if stride < 0)
        strides = [abs(stride) for stride in array.strides]
        tap.touch_host(
            kind, tap.operator_id(f"NumPy's {name}", "array"), lowest, array.itemsize, array.shape, strides
        )


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, PinnedArray) else value


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, (list, tuple)):
        for member in value:
            yield from _arrays(member)
    elif isinstance(value, PinnedArray):
        yield value


def _report(kind: int, name: str, value: Any) -> None:
    for array in _arrays(value):
        PinnedArray.report(kind, name, array)


class PinnedArray(Array):
    """Its views report too. Whatever is computed from it is a plain array."""

    report: ClassVar[Callable[[int, str, Array], object]] = staticmethod(lambda kind, name, array: None)

    def _report_selection(self, index: Any, whole: int, some: int, name: str) -> None:
        indices = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, (list, np.ndarray, bool, str)) for part in indices):
            _report(some, name, self)
        else:
            # With an ellipsis, NumPy gives a view even of one element.
            as_view = indices if any(part is ... for part in indices) else (*indices, ...)
            _report(whole, name, super().__getitem__(as_view))

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if isinstance(result, PinnedArray) and np.may_share_memory(_plain(result), _plain(self)):
            return result
        self._report_selection(index, READ, READ_SOME, "indexing")
        return _plain(result)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        _report(READ, "assignment", value)
        self._report_selection(index, WRITE, WRITE_SOME, "assignment")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out", ())
        _report(WRITE_SOME if method == "at" else READ, ufunc.__name__, inputs[:1])
        _report(READ, ufunc.__name__, inputs[1:])
        _report(WRITE, ufunc.__name__, out)
        result = getattr(ufunc, method)(
            *_plain(inputs), **{key: _plain(value) for key, value in kwargs.items()}
        )
        return out[0] if len(out) == 1 else result  # So that `array += 1` keeps the array watched.

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__
        result = func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        _report(WRITE, name, kwargs.get("out"))
        if kwargs.get("out") is None and (views := _as_views(result, args)) is not None:
            return views
        if name not in _ONLY_INSPECT:
            if (kind := _FIRST_ARGUMENT.get(name, READ)) is not None:
                _report(kind, name, args[:1])
            _report(READ, name, [*args[1:], *(value for key, value in kwargs.items() if key != "out")])
        return result


def _as_views(result: Any, args: Any) -> Any:
    """The result of a function such as reshape or split, still watched; None for any other."""
    several = type(result) in (list, tuple)
    parts, source = result if several else [result], next(_arrays(args), None)
    if source is None or not parts:
        return None
    if not all(type(part) is np.ndarray and np.may_share_memory(part, _plain(source)) for part in parts):
        return None
    views = [part.view(PinnedArray) for part in parts]
    return type(result)(views) if several else views[0]


def _reporting(name: str, kind: int) -> Callable[..., Any]:
    def method(self: PinnedArray, *args: Any, **kwargs: Any) -> Any:
        plain = _plain(self)
        result = getattr(plain, name)(*args, **kwargs)
        if result is plain:  # As from astype(copy=False), which then reads nothing.
            return self
        _report(READ_SOME if name == "item" and args else kind, name.strip("_"), self)
        return result

    return method


for _kind, _names in _METHODS.items():
    for _name in _names.split():
        setattr(PinnedArray, _name, _reporting(_name, _kind))
