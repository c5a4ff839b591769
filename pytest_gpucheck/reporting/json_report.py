"""The JSON report. Its format is versioned: every later release reads what this one writes."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from pytest_gpucheck.results import Results

VERSION = 1


def write(results: Results, path: Path) -> None:
    report = {
        "version": VERSION,
        "device": results.device,
        "findings": [finding.to_json() for finding in results.findings],
        "silenced": [finding.to_json() for finding in results.silenced],
        "unchecked": [asdict(entry) for entry in results.unchecked],
        "checked": sorted(results.checked),
        "counts": {check: dict(sorted(counts.items())) for check, counts in sorted(results.counts.items())},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
