"""Finds the ignore comments of a C++ file, and the lines that they cover."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_gpucheck.api import ignore_comments
from pytest_gpucheck.api.ignore_comments import IgnoreComment
from pytest_gpucheck.checks.launches.reading.source import SourceFile

_CODE = re.compile(r"\S")


def find(file: SourceFile, name: str) -> Iterator[tuple[range, IgnoreComment]]:
    """A comment covers its own lines, and the next if it stands alone. `name` is the file's, for reports."""
    text = file.text
    for start, end in file.comments if "gpucheck" in text.content.lower() else ():
        if "gpucheck" not in (words := text.content[start:end]).lower():
            continue
        first, last = text.line_number(start), text.line_number(end - 1)
        is_alone = not _CODE.search(
            file.directives.live, text.line_span(start)[0], text.line_span(end - 1)[1]
        )
        for number, line in enumerate(words.split("\n"), first):
            if comment := ignore_comments.parse(line, name, number):
                yield range(number, last + 1 + is_alone), comment
