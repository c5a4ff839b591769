"""The ini keys of the context check."""

from __future__ import annotations

import re

from pytest_gpucheck.settings.settings import Setting

NOTE = "note: "  # Starts the name of a count that is a line for the summary.


def _size(given: str | int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", str(given).strip().lower())
    if not match or (size := int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))) < 1:
        raise ValueError(f"'{given}' is not a size such as '1MiB' or '256KiB'.")
    return size


THRESHOLD = Setting(
    "gpucheck_leak_threshold", "The least device memory that counts as a leak.", 1 << 20, clean=_size
)
RESTORE = Setting(
    "gpucheck_restore_state", "Put back the settings, streams and device that a test leaks.", False, "bool"
)
SETTINGS = (THRESHOLD, RESTORE)
