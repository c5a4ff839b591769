"""Recognises a command that runs torch code where our `sitecustomize` cannot reach it."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

_SCRIPT_BYTES = 1 << 16
_TORCH = re.compile(r"\b(import|from)\s+torch\b|\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_IGNORES_PATH = re.compile(r"\bpython[\d.]*\s+(?:-[WX]\s*\S+\s+|-[a-zA-V]+\s+)*?-[bBdiOPqsuv]*([IES])")
_REPLACES_PATH = re.compile(r"(?:^|[\s;&(])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)\S*\s.*\b(python|torchrun)")


def why_out_of_reach(command: Any, cwd: Any) -> str:
    """Empty for any other. It reads only the command and its script, so it spares helpers such as pip."""
    parts = command if isinstance(command, list | tuple) else [command]
    text = " ".join(os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike))
    text = text.replace(sys.executable, "python")
    if flag := _IGNORES_PATH.search(text):
        why = f"Python was started with -{flag[1]}"
    elif _REPLACES_PATH.search(text):
        why = "its command replaces PYTHONPATH"
    else:
        return ""
    scripts = [
        Path(os.fsdecode(cwd or ""), name) for name in re.split(r"[\s'\"]", text) if name.endswith(".py")
    ]
    return why if any(map(_TORCH.search, [text, *map(_start_of, scripts)])) else ""


def _start_of(script: Path) -> str:
    try:
        if script.is_file():  # Reading a pipe would block, or take the child's input.
            with script.open("rb") as file:
                return file.read(_SCRIPT_BYTES).decode(errors="replace")
    except (OSError, ValueError):
        pass
    return ""
