"""The project's C++ and CUDA files, and which of them each one has in view."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from pytest_gpucheck.api.cpp import HOST_SUFFIXES
from pytest_gpucheck.checks.launches.reading.directives import Include
from pytest_gpucheck.checks.launches.reading.lexer import words_of
from pytest_gpucheck.checks.launches.reading.source import SourceFile
from pytest_gpucheck.checks.launches.vocabulary import TORCH_FOLDERS


class Project:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(dict.fromkeys(paths))
        self._files: dict[str, SourceFile] = {}
        self._included: dict[SourceFile, list[tuple[Include, SourceFile | None]]] = {}
        self._views: dict[SourceFile, dict[SourceFile, None]] = {}
        self._bindings: dict[Path, bool] = {}
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        self._host_files: defaultdict[Path, list[Path]] = defaultdict(list)  # By folder.
        for path in self.paths:
            if path.name.endswith(HOST_SUFFIXES):
                self._host_files[path.parent].append(path)
            self._by_name[path.name].append(path.as_posix())
        self._by_suffix: dict[str, list[str]] = {}

    def file(self, path: Path | str) -> SourceFile:
        if (key := path if isinstance(path, str) else path.as_posix()) not in self._files:
            self._files[key] = SourceFile(Path(path))
        return self._files[key]

    def mentioning(self, word: str) -> Sequence[SourceFile]:
        return self._word_index.get(word, ())

    @cached_property
    def _word_index(self) -> dict[str, list[SourceFile]]:
        index = defaultdict(list)
        for file in map(self.file, self.paths):
            for word in words_of(file.text.content):
                index[word].append(file)
        return index

    def included(self, file: SourceFile) -> list[tuple[Include, SourceFile | None]]:
        """Each include, with its file if that is the project's."""
        if file not in self._included:
            self._included[file] = [(include, self._resolve(include.name, file)) for include in file.includes]
        return self._included[file]

    def _resolve(self, name: str, including: SourceFile) -> SourceFile | None:
        own = including.path.as_posix()
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(own), name))
        if os.path.isfile(beside):  # noqa: PTH113
            return self.file(beside)
        if name not in self._by_suffix:
            suffix = "/" + posixpath.normpath(name).replace("../", "")
            namesakes = self._by_name.get(posixpath.basename(name), ())
            self._by_suffix[name] = [path for path in namesakes if path.endswith(suffix)]
        found = [path for path in self._by_suffix[name] if path != own]
        # Of several files with this ending, a build would mean the one in the same part of the tree.
        folder = own
        while len(found) > 1:
            folder = posixpath.dirname(folder)
            if near := [path for path in found if path.startswith(folder.rstrip("/") + "/")]:
                return self.file(near[0]) if len(near) == 1 else None
            if folder == posixpath.dirname(folder):
                return None
        return self.file(found[0]) if found else None

    def view(self, file: SourceFile) -> dict[SourceFile, None]:
        """The file and all that it includes, as an ordered set."""
        if file not in self._views:
            view, queue = {file: None}, [file]
            for current in queue:
                for _, header in self.included(current):
                    if header and header not in view:
                        view[header] = None
                        queue.append(header)
            self._views[file] = view
        return self._views[file]

    def includes_any(self, file: SourceFile, prefixes: tuple[str, ...]) -> bool:
        return any(include.name.startswith(prefixes) for seen in self.view(file) for include in seen.includes)

    def is_extension(self, file: SourceFile) -> bool:
        """Whether the file's code runs inside PyTorch."""
        if self.includes_any(file, TORCH_FOLDERS):
            return True
        folder = file.path.parent
        if folder not in self._bindings:
            hosts = self._host_files[folder]
            self._bindings[folder] = any(self.includes_any(self.file(path), TORCH_FOLDERS) for path in hosts)
        return self._bindings[folder] and not any(function.name == "main" for function in file.functions)
