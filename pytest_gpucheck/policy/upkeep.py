"""After a run: which suppressions and entries of the baseline are no longer needed. Imports no pytest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy import baseline
from pytest_gpucheck.policy.options import BASELINE, UPDATE_OPTION
from pytest_gpucheck.policy.policy import Policy
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.policy.suppressions import Suppression

_STALE_ENTRIES_NAMED = 10


@dataclass(frozen=True)
class Extent:
    """How much of the suite ran. A run says nothing about the rest."""

    finished: Mapping[str, Collection[str]]  # By test: the checks that saw it run to its end.
    collected: Collection[str] = ()
    whole_files: bool = False  # Every test of each collected file ran.
    whole_suite: bool = False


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
    findings = [*results.findings, *results.silenced]
    results.fixed = _fixed(policy, results, extent, files)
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
    stale = [entry for key, entry in policy.baseline.entries.items() if key not in kept]
    notes = [f"  {e.rule} at {e.site.path}: {e.site.source}" for e in stale[:_STALE_ENTRIES_NAMED]]
    title = f"baseline: {counted(len(stale), 'finding')} no longer met; {UPDATE_OPTION} tidies the file"
    return [title, *notes] if stale else [], []


def _fixed(policy: Policy, results: Results, extent: Extent, files: set[str]) -> dict[str, list[str]]:
    if not policy.baseline.entries:
        return {}
    unsure = {(entry.nodeid, entry.check) for entry in results.unchecked}
    # Without parameters, which often depend on the machine.
    functions = {nodeid.partition("[")[0] for nodeid in extent.collected}

    def is_gone(nodeid: str) -> bool:
        file = nodeid.partition("::")[0]
        renamed = file in files and nodeid.partition("[")[0] not in functions
        return extent.whole_suite and (renamed or not (policy.run.root / file).exists())

    def would_have_met(nodeid: str, rule: str) -> bool:
        check = results.rules[rule].check if rule in results.rules else ""
        if policy.severity(rule) == "off" or not unsure.isdisjoint({(nodeid, check), ("", check)}):
            return False
        return check in extent.finished.get(nodeid, ()) or is_gone(nodeid)

    # What a suppression now covers needs no entry.
    still_met = [f for f in (*results.findings, *results.silenced) if f.silenced in ("", baseline.SILENCED)]
    return policy.baseline.fixed(still_met, would_have_met)
