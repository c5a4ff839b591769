"""After a run: which suppressions and entries of the baseline are no longer needed. Imports no pytest."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy import baseline
from pytest_gpucheck.policy.options import BASELINE, UPDATE_OPTION
from pytest_gpucheck.policy.policy import Policy
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.policy.suppressions import Suppression

_STALE_ENTRIES_NAMED = 10
_RUN = " (arguments "


@dataclass(frozen=True)
class Extent:
    """How much of the suite ran. A run says nothing about the rest."""

    finished: Mapping[str, Collection[str]]  # By test: the checks that saw it run to its end.
    collected: Collection[str] = ()
    whole_files: bool = False  # Every test of each collected file ran.
    whole_suite: bool = False
    arguments: Sequence[str] | None = None  # Of a script, which may run other code when given others.

    def name_in_baseline(self, nodeid: str) -> str:
        """The arguments may hold a secret, and the baseline is committed."""
        if self.arguments is None:
            return nodeid
        return f"{nodeid}{_RUN}{hashlib.sha256(json.dumps([*self.arguments]).encode()).hexdigest()[:6]})"


def review(
    policy: Policy, results: Results, extent: Extent, declared: Iterable[Suppression] = ()
) -> tuple[list[str], list[str]]:
    """Fills in what is unused and fixed, and updates the baseline if asked. Returns notes and problems."""
    results.note_unused(filter(policy.could_have_silenced, [*policy.ignored, *declared]))
    files = {nodeid.partition("::")[0] for nodeid in extent.collected}
    results.needed_elsewhere = {
        unused.name
        for unused in results.unused
        if not (extent.whole_suite or (extent.whole_files and unused.path in files))
    }
    findings = [
        replace(f, nodeid=extent.name_in_baseline(f.nodeid)) for f in (*results.findings, *results.silenced)
    ]
    results.fixed = _fixed(policy, results, findings, extent, files)
    path = policy.baseline_path
    if policy.updating:
        try:
            return [baseline.update_file(path, findings, results.fixed)], []
        except (BadFile, OSError) as error:
            return [], [f"the baseline was not updated: {error}"]
    if policy.run[BASELINE] and not path.exists():
        return [f"baseline: {path} does not exist yet; {UPDATE_OPTION} writes it"], []
    if not (extent.whole_suite and results.fixed):
        return [], []
    kept = policy.baseline.updated(baseline.recordable(findings), results.fixed).entries
    wanted = {name for key, entry in kept.items() for name in (key, entry.fingerprint)}
    stale = [entry for key, entry in policy.baseline.entries.items() if key not in wanted]
    notes = [f"  {e.rule} at {e.site.path}: {e.site.source}" for e in stale[:_STALE_ENTRIES_NAMED]]
    title = f"baseline: {counted(len(stale), 'finding')} no longer met; {UPDATE_OPTION} tidies the file"
    return [title, *notes] if stale else [], []


def _fixed(
    policy: Policy, results: Results, findings: list[Finding], extent: Extent, files: set[str]
) -> dict[str, list[str]]:
    if not policy.baseline.entries:
        return {}
    unsure = {
        (entry.nodeid and extent.name_in_baseline(entry.nodeid), entry.check) for entry in results.unchecked
    }
    finished = {extent.name_in_baseline(nodeid): checks for nodeid, checks in extent.finished.items()}
    # Without parameters, which often depend on the machine.
    functions = {nodeid.partition("[")[0] for nodeid in extent.collected}

    def is_gone(nodeid: str) -> bool:
        name, is_script, _ = nodeid.partition(_RUN)
        file, is_test, _ = name.partition("::")
        if not (
            extent.whole_suite and (is_test or file.endswith(".py"))
        ):  # `gpucheck run -m` names a module.
            return False
        renamed = not is_script and is_test and file in files and name.partition("[")[0] not in functions
        return bool(renamed) or not os.path.exists(policy.run.root / file)  # noqa: PTH110

    def would_have_met(nodeid: str, rule: str) -> bool:
        check = results.rules[rule].check if rule in results.rules else ""
        if policy.severity(rule) == "off" or not unsure.isdisjoint({(nodeid, check), ("", check)}):
            return False
        return check in finished.get(nodeid, ()) or is_gone(nodeid)

    # What a suppression now covers needs no entry.
    still_met = [f for f in findings if f.silenced in ("", baseline.SILENCED)]
    return policy.baseline.fixed(still_met, would_have_met)
