"""Reads a `.npy` file in pieces, and never unpickles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from pytest_gpucheck.checks.numerics.watch.statistics import PIECE, Values

_MAPPED_FROM = 64 << 20  # Bytes.


class BadFile(ValueError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


class NpyFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._read_header()
        except OSError as error:
            raise BadFile(path, f"cannot be read ({error.strerror})") from None

    def _read_header(self) -> None:
        if not self.path.is_file():  # Opening a pipe would wait for ever.
            raise BadFile(self.path, "not a regular file")
        with self.path.open("rb") as file:
            try:
                major, _ = npy_format.read_magic(file)
                read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
                self.shape, self._by_columns, self._dtype = read(file)
            except Exception:  # NumPy's parser raises errors of several kinds.
                raise BadFile(self.path, "not a .npy file, or cut off within its header") from None
            self._offset = file.tell()
        if self._dtype.hasobject:
            raise BadFile(self.path, "holds pickled objects, which are never loaded")
        if self._dtype.kind not in "biufc" or min(self.shape, default=0) < 0:
            raise BadFile(
                self.path, f"holds {self._dtype} with shape {self.shape}, which is no tensor of numbers"
            )
        self._count = math.prod(self.shape)
        needed, present = self._count * self._dtype.itemsize, self.path.stat().st_size - self._offset
        if present < needed:
            raise BadFile(self.path, f"truncated: it has {present} of {needed} bytes of data")

    def pieces(self, like: Values | None = None) -> Iterator[NDArray[Any]]:
        if isinstance(like, NpyFile) and like._by_columns != self._by_columns:
            elements = (self._mapped().T if like._by_columns else self._mapped()).flat
            yield from (elements[start : start + PIECE] for start in range(0, self._count, PIECE))
            return
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                for start in range(0, self._count, PIECE):
                    size = min(PIECE, self._count - start) * self._dtype.itemsize
                    if len(data := file.read(size)) < size:
                        raise BadFile(self.path, "truncated while it was being read")
                    yield np.frombuffer(data, self._dtype)
        except OSError as error:
            raise BadFile(self.path, f"cannot be read ({error.strerror})") from None

    def array(self) -> NDArray[Any]:
        if self._count * self._dtype.itemsize >= _MAPPED_FROM:
            return self._mapped()
        return np.asarray(np.load(self.path, allow_pickle=False))

    def _mapped(self) -> NDArray[Any]:
        return np.memmap(
            self.path, self._dtype, "r", self._offset, self.shape, "F" if self._by_columns else "C"
        )
