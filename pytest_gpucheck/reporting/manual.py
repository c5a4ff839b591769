"""The rules' explanations, from the manual that ships in the package."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_PAGES = Path(__file__).parents[1] / "docs"


def pointer(check: str, rule: str) -> str:
    return f"gpucheck explain {rule} (docs/{check}.md#{rule})"


@functools.cache
def explanation(check: str, rule: str) -> str:
    """The rule's section of its check's page, as Markdown with no heading; empty if there is none."""
    page = next((page for page in _PAGES.glob("*.md") if page.stem == check), None)
    text = page.read_text(encoding="utf-8") if page else ""
    section = re.search(rf"^## `?{re.escape(rule)}`?\s*$(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL)
    return section[1].strip() if section else ""
