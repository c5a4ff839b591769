"""Which tensors are meant: a kind and a glob over dotted names, as in `grad:encoder.*.weight`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
from pytest_gpucheck.settings.settings import unknown_name

KINDS = ("param", "grad", "buffer", "input", "output")


@dataclass(frozen=True)
class Target:
    kind: str
    pattern: str

    @classmethod
    def parse(cls, text: object) -> Target:
        if not isinstance(text, str) or ":" not in text:
            kinds = ", ".join(f"{kind}:" for kind in KINDS)
            raise BadWatchpoint(
                f"the target {text!r} must start with one of {kinds}, as in 'param:*.weight'."
            )
        kind, _, pattern = text.partition(":")
        if (kind := kind.strip().lower()) not in KINDS:
            raise BadWatchpoint(unknown_name("kind of target", kind, KINDS))
        return cls(kind, pattern.strip())

    def matches(self, kind: str, name: str) -> bool:
        return kind == self.kind and (name == self.pattern or fnmatchcase(name, self.pattern))

    def __str__(self) -> str:
        return f"{self.kind}:{self.pattern}"


def parse_targets(given: str | Iterable[str]) -> tuple[Target, ...]:
    """One target, several separated by commas, or a list of them."""
    texts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    if not (targets := tuple(map(Target.parse, texts))):
        raise BadWatchpoint("no target is given.")
    return targets


def no_match(target: Target, known: Iterable[tuple[str, str]]) -> str:
    """`known`: the kinds and names that there are."""
    everything = sorted(set(known))
    similar = [f"{kind}:{name}" for kind, name in everything if kind == target.kind]
    names = similar or [f"{kind}:{name}" for kind, name in everything]
    if not names:
        return f"'{target}' matches nothing."
    nearest = difflib.get_close_matches(str(target), names, n=5, cutoff=0)
    return f"'{target}' matches nothing. The nearest names: {', '.join(nearest)}."
