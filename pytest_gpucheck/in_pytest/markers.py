"""The markers that silence or expect findings."""

from __future__ import annotations

from collections.abc import Collection

import pytest

from pytest_gpucheck.in_pytest.options import EXPECT_MARKER
from pytest_gpucheck.policy.suppressions import Suppression
from pytest_gpucheck.settings.settings import BadSetting, names, unknown_name


def read(item: pytest.Item, marker: str, known_rules: Collection[str]) -> list[Suppression]:
    found = []
    for node, mark in item.iter_markers_with_node(marker):
        if set(mark.kwargs) - {"reason"} or not all(isinstance(argument, str) for argument in mark.args):
            raise BadSetting(f"@pytest.mark.{marker} takes the names of rules, and reason='...'.")
        rules = tuple(names(mark.args))
        if marker == EXPECT_MARKER and not rules:
            raise BadSetting(f"@pytest.mark.{marker} needs the name of a rule.")
        for rule in rules:
            if rule not in known_rules:
                raise BadSetting(f"@pytest.mark.{marker}: {unknown_name('rule', rule, known_rules)}")
        # One marker serves all the parameters of a test: it is used if any of them needs it.
        path, separator, test = node.nodeid.partition("::")
        name = f"the marker {marker}({', '.join(rules)}) on {path}{separator}{test.partition('[')[0]}"
        found.append(Suppression(name, rules, str(mark.kwargs.get("reason", "")), path))
    return found


def unmet(rules: Collection[str]) -> str:
    return f"@pytest.mark.{EXPECT_MARKER}: the test got no finding of {', '.join(rules)}."
