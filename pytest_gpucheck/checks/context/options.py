"""The ini keys of the context check."""

from __future__ import annotations

from pytest_gpucheck.settings.settings import Setting, byte_size

NOTE = "note: "  # Starts the name of a count that is a line for the summary.


THRESHOLD = Setting(
    "gpucheck_leak_threshold",
    "The least device memory that counts as a leak.",
    1 << 20,
    clean=byte_size(least=1),
)
RESTORE = Setting(
    "gpucheck_restore_state", "Put back the settings, streams and device that a test leaks.", False, "bool"
)
SETTINGS = (THRESHOLD, RESTORE)
