"""What a process that collects tests knows of the run as a whole. Under xdist only the workers collect."""

from __future__ import annotations

import glob
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

from pytest_gpucheck.api.findings import Result, Rule, Unchecked, decode, encode
from pytest_gpucheck.device.selection import describe_device
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.in_pytest.outside import Outside
from pytest_gpucheck.in_pytest.runner import results_of
from pytest_gpucheck.policy import suppressions
from pytest_gpucheck.policy.suppressions import Suppression
from pytest_gpucheck.settings.settings import ENABLED

WORKER_KEY = "gpucheck"  # In xdist's workerinput and workeroutput.
_RESULTS = ("of_collection", "outside_tests", "confirmed")


@dataclass
class Survey:
    device: str = ""
    narrowed: bool = True  # Tests were picked within files, as by -k or a node id.
    rules: list[Rule] = field(default_factory=list)
    comments: list[Suppression] = field(default_factory=list)
    of_collection: list[Result] = field(default_factory=list)
    outside_tests: list[Result] = field(default_factory=list)  # Not yet judged.
    confirmed: list[Result] = field(default_factory=list)  # Findings of the tests again, with witnesses.

    def to_text(self) -> str:
        return json.dumps({**asdict(self), **{key: list(map(encode, vars(self)[key])) for key in _RESULTS}})

    @classmethod
    def from_text(cls, text: str) -> Survey:
        data = json.loads(text)
        rules = [Rule(**rule) for rule in data["rules"]]
        comments = list(map(Suppression.from_json, data["comments"]))
        results = (list(map(decode, data[key])) for key in _RESULTS)
        return cls(data["device"], data["narrowed"], rules, comments, *results)


class Surveyor:
    def __init__(self, engine: Engine, outside: Outside) -> None:
        self.engine, self._outside = engine, outside
        self.confirmed: Callable[[], Iterable[Result]] = list
        self._collected = 0
        self._narrowed = True
        self._files: set[Path] = set()
        self._of_collection: list[Result] = []

    def pytest_itemcollected(self) -> None:
        self._collected += 1

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._of_collection += results_of(report)
        if report.failed and self.engine.run[ENABLED]:
            self._of_collection.append(Unchecked("it could not be collected", "all", report.nodeid))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        # By count, since some sharding plugins drop tests without calling them deselected.
        self._narrowed = (
            len(session.items) < self._collected
            or bool(config.getoption("lf", default=False))
            or any("::" in argument for argument in config.args)
        )
        if self.engine.run[ENABLED]:
            self._files = {item.path for item in session.items}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[WORKER_KEY] = self.survey().to_text()

    def survey(self) -> Survey:
        run = self.engine.run
        comments = suppressions.comments_in(run.root, self._project_files()) if run[ENABLED] else []
        rules = list(self.engine.rules.values())
        results = self._of_collection, self._outside.close(), list(self.confirmed())
        return Survey(describe_device(run), self._narrowed, rules, comments, *results)

    def _project_files(self) -> list[str]:
        """Those that were collected or imported: of any other, this run says nothing."""
        # Not getattr, which would wake lazy modules.
        namespaces = (
            object.__getattribute__(m, "__dict__") for m in [*sys.modules.values()] if _is_module(m)
        )
        imported = {name for namespace in namespaces if isinstance(name := namespace.get("__file__"), str)}
        root = str(self.engine.run.root)
        inside = (name for name in {*imported, *map(str, self._files)} if name.startswith(root))
        paths = map(self.engine.run.sources.relative, inside)
        return sorted(path for path in paths if "-packages/" not in path and not path.startswith("/"))


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


def covers_the_suite(config: pytest.Config) -> bool:
    """Whether the paths on the command line leave no part of the project's tests out."""
    if _ignores_more_than_usual(config):
        return False
    root = config.rootpath
    usual = [path for name in ("tests", "test") if (path := root / name).is_dir()] or [root]
    suite = [path for pattern in config.getini("testpaths") for path in _expand(root, pattern)] or usual
    given = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return all(any(path.resolve().is_relative_to(folder) for folder in given) for path in suite)


def _ignores_more_than_usual(config: pytest.Config) -> bool:
    """What the ini file's own `addopts` ignores is no part of the suite."""
    usual = sum(str(word).startswith("--ignore") for word in config.getini("addopts"))
    return sum(len(config.getoption(name) or ()) for name in ("ignore", "ignore_glob")) > usual


def _expand(root: Path, pattern: str) -> list[Path]:
    return [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
