"""Places a finding in the checkout, since GitHub shows nothing at any other file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pytest_gpucheck.api.findings import Finding, Location

_FOREIGN = re.compile(r"^/|(?:^|/)(?:site|dist)-packages/")


def repository_path(path: str, root: Path) -> str:
    """GitHub finds files from the top of its checkout, which may lie above the root directory."""
    top = Path(os.environ.get("GITHUB_WORKSPACE") or root)
    whole = root / path
    return whole.relative_to(top).as_posix() if whole.is_relative_to(top) else path


def anchor(finding: Finding, root: Path) -> Location:
    """The blamed line. If that is another project's, the nearest line of ours that leads to the finding."""
    lines = [finding.location, *filter(None, [finding.related])]
    candidates = [
        frame
        for line in lines
        for stack in ([line], *(part.stack for part in finding.evidence if line in part.stack))
        for frame in stack
    ]
    if (file := finding.nodeid.partition("::")[0]).endswith(".py"):
        candidates.append(Location(file, 1))
    own = (line for line in candidates if not _FOREIGN.search(repository_path(line.path, root)))
    return next(own, finding.location)
