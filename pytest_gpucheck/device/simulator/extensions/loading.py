"""Binds a library's calls of CUDA to the bridge, just before Python or ctypes opens it.

We first open a small library of our own with RTLD_DEEPBIND. It needs the user's library and then the bridge,
so the bridge comes before any real cudart. It also defines what the bridge lacks, to name it when called.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.machinery
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.kernel_names import qualified_name
from pytest_gpucheck.device.simulator.extensions import card, fatbin, stand_ins
from pytest_gpucheck.device.simulator.extensions.elf import Library
from pytest_gpucheck.instrument.build import _compiler, cache_folder, torch_folder

_CUDA_LIBRARY = re.compile(
    r"lib(c10_cuda|torch_cuda|cuda|cudart|cu(blas|dnn|fft|file|pti|rand|solver|sparse)[A-Za-z_]*"
    r"|nccl|nv(rtc|jpeg|JitLink|shmem_host|idia-ml))([-.].*)?\.so"
)
_CUDA_SYMBOL = re.compile(
    r"(__cuda|cuda|cu|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc|nvjpeg|nvml)[A-Z]\w*"
    r"|(aoti_)?torch_\w*cuda_\w*"
    r"|_ZNK?((3c10|2at)4cuda|2at\d+CUDAGenerator|5torch4cuda4nccl|2at6detail\d+[a-z_]+_cudaE)\w*"
)
# A library with no kernels that mentions none of these needs nothing of ours.
_SIGNS = (b"__cudaRegisterFatBinary", b"libcudart", b"\0cudaM", b"3c104cuda", b"2at4cuda", b"_cuda.so")
_FATBINS = ".nv_fatbin"
_open = ctypes.CDLL.__init__


class _Opened(ctypes.CDLL):
    __init__ = _open


def _is_loaded(name: str) -> bool:
    try:
        return bool(_Opened(name, os.RTLD_NOLOAD))
    except OSError:
        return False


def _is_torch_or_cuda(path: Path) -> bool:
    return bool(_CUDA_LIBRARY.match(path.name)) or path.is_relative_to(torch_folder())


def _locate(name: str, folders: list[str]) -> Path | None:
    """The system's own folders are left out: no extension lives there."""
    searched = [""] if "/" in name else [*filter(None, os.getenv("LD_LIBRARY_PATH", "").split(":")), *folders]
    return next((path for folder in searched if (path := Path(folder, name).absolute()).is_file()), None)


def _family(name: str) -> list[Library]:
    """The library, and those of the user's that it brings with it."""
    found: dict[Path, Library] = {}
    waiting: list[tuple[str, list[str]]] = [(name, [])]
    for wanted, folders in waiting:
        path = _locate(wanted, folders)
        if path and path.resolve() not in found and not _is_torch_or_cuda(path):
            with contextlib.suppress(OSError, ValueError):  # The real loader will say what is wrong.
                found[path.resolve()] = library = Library(path)
                waiting += [(needed, [*library.search_path, *folders]) for needed in library.needed]
    return list(found.values())


def _uses_cuda(library: Library) -> bool:
    if not any(map(library.mentions, _SIGNS)):  # Far quicker than reading the symbols.
        return bool(library.section(_FATBINS))
    return (
        bool(library.section(_FATBINS))
        or any(map(_CUDA_SYMBOL.fullmatch, library.imports))
        or any(map(_CUDA_LIBRARY.match, library.needed))
    )


def _has_own_runtime(library: Library) -> bool:
    return bool(library.section(_FATBINS)) and "__cudaRegisterFatBinary" not in library.imports


def _can_run(library: Library) -> bool:
    fatbins = fatbin.each_in(library.section(_FATBINS))
    return not _has_own_runtime(library) and any(fatbin.runnable(one, card.architecture()) for one in fatbins)


def _link(source: str, *arguments: str) -> str:
    """A small C library, kept by what it is made of."""
    key = hashlib.sha256(repr((source, arguments)).encode()).hexdigest()[:16]
    library = cache_folder() / "extensions" / "links" / f"{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            flags = ["-shared", "-fPIC", "-fexceptions", "-nostdlib", "-Wl,--no-as-needed"]
            command = [*_compiler(), *flags, "-xc", "-", "-xnone", *arguments, "-o", f"{scratch}/made"]
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
            Path(scratch, "made").replace(library)
    return str(library)


def _empty_library(name: str) -> str:
    return _link("", "-Xlinker", f"-soname={name}")


def _definitions(family: list[Library], bridge: Library) -> str:
    """C for what the libraries import from CUDA and the bridge lacks."""
    defined = bridge.definitions.union(*(library.definitions for library in family))
    lines = ["long bridge_missing(const char*, _Bool); void* bridge_open(const char*, const char*, int);"]
    for symbol in sorted({symbol for library in family for symbol in library.imports} - defined):
        if _CUDA_SYMBOL.fullmatch(symbol):
            name, is_cpp = json.dumps(qualified_name(symbol)), int(symbol.startswith("_Z"))
            lines.append(f"long {symbol}(void) {{ return bridge_missing({name}, {is_cpp}); }}")
    if static := [library.path.name for library in family if _has_own_runtime(library)]:
        body = f"return bridge_open({json.dumps(static[0], ensure_ascii=False)}, name, flags);"
        lines.append(f"void* dlopen(const char* name, int flags) {{ {body} }}")
    return "\n".join(lines)


def _bind(family: list[Library], flags: int) -> None:
    """Raises OSError as opening the library itself would."""
    from pytest_gpucheck.device.simulator.extensions import bridge

    try:
        for library in family:
            for needed in filter(_CUDA_LIBRARY.match, library.needed):
                if not _is_loaded(needed) and not _locate(needed, library.search_path):
                    _Opened(_empty_library(needed))
        # Through an empty twin, since the linker would record the library's soname in the place of its path.
        needs = (_empty_library(str(family[0].path)), str(bridge.library().path))
        binder = _link(_definitions(family, bridge.library()), *needs)
    except (OSError, CannotStart, subprocess.CalledProcessError) as error:
        raise gaps.NotSimulated(f"loading {family[0].path.name} here: {error}") from error
    for needed in (needed for library in family for needed in library.needed):
        if version := re.fullmatch(r"libcudart\b.*\.so\.(\d+).*", needed):
            card.cuda_major = int(version[1])
    # Code that is written against torch has a caller that catches exceptions. One through ctypes has none.
    catches = any(library.mentions(b"_ZN3c10") or library.mentions(b"aoti_torch_") for library in family)
    with bridge.loading(catches):
        _Opened(binder, (flags & ~os.RTLD_GLOBAL) | os.RTLD_DEEPBIND)


def _prepare(name: str, flags: int) -> None:
    family = _family(name)
    if any(map(_uses_cuda, family)) and not flags & os.RTLD_NOLOAD and not _is_loaded(str(family[0].path)):
        with stand_ins.for_new_operators(keeps_cuda_kernels=any(map(_can_run, family))):
            _bind(family, flags)


def _loaded_too_early() -> Iterator[str]:
    """Their calls go to the real cudart, where we cannot see them."""
    paths = set(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(errors="replace"), re.M))
    for path in map(Path, sorted(paths)):
        # Each of torchvision's operators says for itself that its CPU kernel stands in.
        if not _is_torch_or_cuda(path) and not {"torchvision", "nvidia"} & set(path.parts):
            with contextlib.suppress(OSError, ValueError):
                if (library := Library(path)).section(_FATBINS) and not _has_own_runtime(library):
                    yield f"the kernels of {path.name}, which was loaded before the simulator started"


def install() -> None:
    loader: Any = importlib.machinery.ExtensionFileLoader
    create_module = loader.create_module

    @functools.wraps(create_module)
    def create(self: Any, spec: Any) -> Any:
        __tracebackhide__ = True
        try:
            _prepare(spec.origin, sys.getdlopenflags())
        except OSError as error:
            raise ImportError(str(error), name=spec.name, path=spec.origin) from None
        return create_module(self, spec)

    @functools.wraps(_open)
    def open_library(
        self: Any, name: Any, mode: int = ctypes.DEFAULT_MODE, *args: Any, **kwargs: Any
    ) -> None:
        __tracebackhide__ = True
        if name:
            _prepare(os.fsdecode(name), mode)
        _open(self, name, mode, *args, **kwargs)

    loader.create_module = create
    ctypes.CDLL.__init__ = open_library  # type: ignore[method-assign]
    too_early = list(_loaded_too_early())
    gaps.add_source(lambda: too_early)
    stand_ins.install()
