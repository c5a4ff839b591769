"""Recognises a command that runs torch code where our `sitecustomize` cannot reach it."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

_SCRIPT_BYTES = 1 << 16
_MOST_SCRIPTS = 16
_TORCH = re.compile(r"\b(import|from)\s+torch\b|\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_IGNORES_PATH = re.compile(r"\bpython[\d.]*['\"]?\s+(?:-[WX]\s*\S+\s+|-[a-zA-V]+\s+)*?-[bBdiOPqsuv]*([IES])")
_REPLACES_PATH = re.compile(
    r"(?:^|[\s;&(])(?:PYTHONPATH=(?!\S*\$\{?PYTHONPATH)|env\s+-i?\s|(?:unset|-u)\s+PYTHONPATH\b)"
)
_PYTHON = re.compile(r"\b(python|torchrun)")


class Command:
    """What a command's words, and the start of the scripts that they name, show of it."""

    def __init__(self, command: Any, cwd: Any) -> None:
        parts = command if isinstance(command, list | tuple) else [command]
        words = " ".join(os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike))
        self._folder = Path(os.fsdecode(cwd or ""))
        shell = self._scripts(words, (".sh", ".bash"))
        self.text = "\n".join([words, *shell]).replace(sys.executable, "python")

    def uses_torch(self) -> bool:
        return any(map(_TORCH.search, [self.text, *self._scripts(self.text, (".py",))]))

    def why_out_of_reach(self) -> str:
        """Empty for any other. It asks for a sign of torch, so it spares helpers such as pip."""
        if flag := _IGNORES_PATH.search(self.text):
            why = f"Python was started with -{flag[1]}"
        elif (found := _REPLACES_PATH.search(self.text)) and _PYTHON.search(self.text, found.end()):
            why = "its command replaces PYTHONPATH"
        else:
            return ""
        return why if self.uses_torch() else ""

    def _scripts(self, text: str, suffixes: tuple[str, ...]) -> list[str]:
        names = [name for name in re.split(r"[\s'\";]", text) if name.endswith(suffixes)]
        return [_start_of(self._folder / name) for name in names[:_MOST_SCRIPTS]]


def _start_of(script: Path) -> str:
    try:
        if script.is_file():  # Reading a pipe would block, or take the child's input.
            with script.open("rb") as file:
                return file.read(_SCRIPT_BYTES).decode(errors="replace")
    except (OSError, ValueError):
        pass
    return ""
