"""A NumPy view of pinned memory that reports its reads and writes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.device.events import READ, READ_SOME, UNSEEN, UNSEEN_READ, UPDATE, WRITE, WRITE_SOME
from pytest_gpucheck.instrument.dynamo import never_compiled

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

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
    WRITE: "fill",
    UPDATE: "partition sort",
    READ_SOME: "take compress",
    WRITE_SOME: "put",
}


def watched(array: Array) -> Array:
    """A view that reports, of an array with no negative stride."""
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return array.view(_class_for(array.ctypes.data, last + array.itemsize)) if array.size else array


def _name(tap: Tap, name: str) -> int:
    return tap.operator_id(f"NumPy's {name}", "array")


def _touch(tap: Tap, kind: int, name: str, array: Array) -> None:
    if array.size:
        pairs = list(zip(array.shape, array.strides, strict=True))
        lowest = array.ctypes.data + sum((size - 1) * stride for size, stride in pairs if stride < 0)
        strides = [abs(stride) for stride in array.strides]
        tap.touch_host(kind, _name(tap, name), lowest, array.itemsize, array.shape, strides)


def _touch_selected(tap: Tap, kind: int, name: str, array: Array, index: Any) -> None:
    """The same index, applied to each element's offset along each axis, gives the addresses."""
    starts = np.int64(array.ctypes.data) + np.broadcast_to(np.int64(0), array.shape)[index]
    axes: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    for offsets, stride in zip(axes, array.strides, strict=True):
        starts = starts + np.broadcast_to(offsets * stride, array.shape)[index]
    runs = np.stack([starts, starts + array.itemsize], axis=-1)
    tap.touch_runs(kind, _name(tap, name), 0, runs, pinned=True)


def _touch_extent(tap: Tap, address: int, size: int) -> None:
    tap.touch_host(UNSEEN_READ, _name(tap, "conversion of an array"), address, 1, [size], [1])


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
        PinnedArray.attempt(_touch, kind, name, _plain(array))


class _LikeNdarray(type):
    """In a table of types, such as those of Dynamo and the DataLoader, these classes are found as ndarray.

    NumPy too looks the class up when it converts an array, as in `np.array(a)` or `b[:] = a`, and calls
    nothing else of ours then. So each buffer has a class of its own, which reports that it may be read.
    """

    extent: tuple[int, int] | None = None  # The buffer's address and size.

    @never_compiled
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is np.ndarray

    @never_compiled
    def __hash__(cls) -> int:
        caller = sys._getframe(1)
        is_numpy = caller.f_globals.get("__name__", "").startswith("numpy.")
        if cls.extent and (is_numpy or origin_of(caller.f_code.co_filename) == "user"):
            PinnedArray.attempt(_touch_extent, *cls.extent)
        return hash(np.ndarray)


@functools.lru_cache(maxsize=256)
def _class_for(address: int, size: int) -> Any:
    return _LikeNdarray("ndarray", (PinnedArray,), {"__module__": "numpy", "extent": (address, size)})


class PinnedArray(Array):
    """Its views report too. Whatever is computed from it is a plain array."""

    # Calls a function with the tap and these arguments, if a test is being watched.
    attempt: ClassVar[Callable[..., object]] = staticmethod(lambda *arguments: None)

    def _report_selection(self, index: Any, kind: int, name: str) -> None:
        indices = _plain(index if isinstance(index, tuple) else (index,))
        if all(type(part) in (int, slice) or part is None or part is ... for part in indices):
            # With an ellipsis, NumPy gives a view even of one element.
            _report(kind, name, super().__getitem__(indices if ... in indices else (*indices, ...)))
        elif self.dtype.names:
            _report(WRITE_SOME if kind >= WRITE else READ_SOME, name, self)
        else:
            PinnedArray.attempt(_touch_selected, kind, name, _plain(self), indices)

    def __buffer__(self, flags: int) -> memoryview:  # Python calls it from 3.12 on.
        _report(UNSEEN_READ, "buffer", self)
        return _plain(self).data  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(_plain(index))
        _report(READ, "indexing", index)
        if isinstance(result, PinnedArray) and np.may_share_memory(_plain(result), _plain(self)):
            return result
        self._report_selection(index, READ, "indexing")
        return _plain(result)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(_plain(index), _plain(value))
        _report(READ, "assignment", [index, value])
        self._report_selection(index, WRITE, "assignment")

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
    views = [part.view(type(source)) for part in parts]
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


def _unwatched(name: str) -> property:
    def get(self: PinnedArray) -> Any:
        _report(UNSEEN, name, self)
        return getattr(_plain(self), name)

    def set_(self: PinnedArray, value: Any) -> None:
        setattr(_plain(self), name, _plain(value))
        _report(WRITE, name, self)

    return property(get, set_)


for _attribute in ("ctypes", "data", "flat"):
    setattr(PinnedArray, _attribute, _unwatched(_attribute))
for _kind, _names in _METHODS.items():
    for _method in _names.split():
        setattr(PinnedArray, _method, _reporting(_method, _kind))
