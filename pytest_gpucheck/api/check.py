"""The interface between a check and whatever runs it: pytest, a child process or a script."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

from pytest_gpucheck.api.findings import Deferred, Location, Result, Rule, Unchecked
from pytest_gpucheck.api.probes import Probe
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.settings.settings import Setting

if TYPE_CHECKING:
    import pytest

T = TypeVar("T")
Phase = Literal["setup", "call", "teardown"]
DeviceKind = Literal["cuda", "sim", "none"]
USED_GPU = "used the GPU"


class CannotStart(Exception):
    """A check or device cannot work here. The message says why and what to do, with no traceback."""


def describe_fault(check_name: str, error: BaseException) -> str:
    if isinstance(error, CannotStart):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"a fault in gpucheck's {check_name} check, not in the test: {error!r} at {where}"


@dataclass
class Run:
    """What the checks of one process share."""

    root: Path
    values: Mapping[str, Any] = field(default_factory=dict)  # Settings by ini key.
    config: pytest.Config | None = None  # None outside pytest.
    device: DeviceKind = "none"
    # Seen by this process and all its children, once a test has begun. None if they cannot report.
    shared_folder: Path | None = None
    in_child: bool = False  # Its one test lasts until the process ends, and an ancestor reports the results.
    # In a test's second run: the `related` lines of the findings to confirm, each as "path:line". With none,
    # the run only shows whether the test can run twice.
    confirming: list[str] | None = None

    def __post_init__(self) -> None:
        self.sources = Sources(self.root)
        self._unchecked: dict[Unchecked, None] = {}

    def __getitem__(self, setting: Setting[T]) -> T:
        return cast(T, self.values.get(setting.key, setting.default))

    def guarded(self, check: Check, function: Callable[..., T], *arguments: Any) -> T | None:
        """Runs a check's code inside a call of the user's. A fault stays out of the test."""
        try:
            return function(*arguments)
        except Exception as error:
            self.not_checked(check, describe_fault(check.name, error))
            return None

    def not_checked(self, check: Check, reason: str) -> None:
        """From any thread. It is reported when the current phase of the test ends."""
        self._unchecked[Unchecked(reason, check.name)] = None

    def take_unchecked(self) -> list[Unchecked]:
        taken = list(self._unchecked)
        for entry in taken:
            del self._unchecked[entry]
        return taken


@dataclass(frozen=True)
class Test:
    """The unit that findings belong to. Outside pytest it is a script, and has no item."""

    __test__ = False  # Not a test class, if a test module imports it.

    nodeid: str
    item: pytest.Item | None = None
    sources: Sources = field(default_factory=lambda: Sources(Path.cwd()), compare=False, repr=False)

    @property
    def location(self) -> Location:
        """The test's first line."""
        if not self.item:
            return Location(self.nodeid.partition("::")[0], 1)
        path, line, name = self.item.reportinfo()
        return self.sources.locate(str(path), (line or 0) + 1, name)

    @property
    def runs_code(self) -> bool:
        """A scanned source file is an item too."""
        return self.item is None or hasattr(self.item, "fixturenames")

    def markers(self, name: str) -> list[pytest.Mark]:
        return list(self.item.iter_markers(name)) if self.item else []

    def uses_fixture(self, name: str) -> bool:
        return name in getattr(self.item, "fixturenames", ())


class Check:
    """Override what you need. An exception is reported as the check's fault, never as the test's.

    A check is created in every run, so its module and `__init__` leave heavy imports to `start`.
    """

    name: ClassVar[str]
    rules: ClassVar[tuple[Rule, ...]] = ()
    on_by_default: ClassVar[bool] = True
    needs_device: ClassVar[bool] = False  # With no GPU, selecting the check brings the simulator.
    outside_pytest: ClassVar[bool] = False  # It also runs in child processes and in scripts.
    enforcing_marker: ClassVar[str] = ""  # In a test with this marker, no finding can be silenced.
    confirms: ClassVar[bool] = False  # While `run.confirming` is set, it yields its findings with witnesses.
    counts_gpu_use: ClassVar[bool] = False  # It yields `Count(USED_GPU)` for each test that does.

    def __init__(self, run: Run, selected: bool) -> None:
        self.run = run
        self.selected = selected

    def applies_to(self, test: Test) -> bool:
        """Also asked of checks that are not selected, so that a marker or fixture can ask for one."""
        return self.selected

    def start(self) -> None:
        """Once per process: at once if selected, else before the first test that it applies to."""

    def begin_test(self, test: Test) -> None:
        """Before the test's fixtures are set up."""

    def after_phase(self, test: Test, phase: Phase) -> Iterable[Result]:
        """Yields what is new since the last call. "teardown" always comes, and is the last."""
        return ()

    def finish(self, deferred: Sequence[Deferred], interrupted: bool) -> Iterable[Result]:
        """Once per run, in the process that reports, where `start` may not have been called.

        Findings and unchecked results name their test in `nodeid`.
        """
        return ()

    def summarize(self, counts: Mapping[str, int]) -> str:
        """A phrase for the summary, from the totals of the counts that this check yielded."""
        return ""

    def build(self) -> None:
        """Compiles its native parts, for `gpucheck build`."""

    def probes(self) -> Iterable[Probe]:
        """Its lines in `gpucheck doctor`, where `start` has not been called."""
        return ()

    def stop(self) -> None:
        """Undoes `start`."""
