"""Each line with `expect: RULE` gets that finding, and no other line gets any. The labels are a model's."""

import functools

import pytest
from cuda_projects import CASES, labels, places, scanner_of

from pytest_gpucheck.checks.launches.folders import files_to_scan

shared_scanner = functools.cache(scanner_of)
FILES = [(CASES / name, path) for name in ("basics", "idioms") for path in files_to_scan([CASES / name], ())]


@pytest.mark.parametrize(("project", "path"), FILES, ids=[str(path.relative_to(CASES)) for _, path in FILES])
def test_findings_are_as_labelled(project, path):
    scan = shared_scanner(project).scan(path)
    assert sorted(places(scan)) == sorted(labels(path))
    assert scan.skipped == []
    # An xdist worker may get any file first.
    assert scanner_of(project).scan(path).findings == scan.findings
