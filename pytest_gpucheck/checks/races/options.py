"""The ini keys and the marker of the races check."""

from pytest_gpucheck.settings.settings import Setting

MARKER = "no_race"
MARKERS = {MARKER: ": a race fails this test, whatever gpucheck's settings and baseline say."}
MARKED_ONLY = Setting(
    "gpucheck_races_marked_only", f"Look for races only in tests marked {MARKER}.", False, "bool"
)
WATCH_NUMPY = Setting(
    "gpucheck_races_numpy",
    "numpy() of a pinned tensor returns an ndarray subclass whose reads and writes are checked.",
    True,
    "bool",
)
SETTINGS = (MARKED_ONLY, WATCH_NUMPY)
