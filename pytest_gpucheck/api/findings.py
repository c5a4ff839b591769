"""What a check yields: plain data that crosses processes as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypeVar

Severity = Literal["error", "warning"]
T = TypeVar("T")


def from_fields(cls: type[T], data: Mapping[str, Any]) -> T:
    """A dataclass from JSON. It passes over unknown keys, since a release may add some within a version."""
    return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    severity: Severity = "error"
    help: str = ""  # Where the rule is explained, such as a URL. Built-in rules point to the manual.
    check: str = ""  # The plugin fills it in.


@dataclass(frozen=True)
class Location:
    path: str  # Relative to the root directory, with forward slashes; absolute if outside it.
    line: int
    function: str = ""
    source: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


@dataclass(frozen=True)
class Evidence:
    """One paragraph of a finding: a sentence, and the lines that it is about, innermost first."""

    title: str
    stack: tuple[Location, ...] = ()


WitnessResult = Literal["test-fails", "value-differs", "no-effect", "not-tried"]  # The strongest first.


@dataclass(frozen=True)
class Witness:
    """What came of running the test again, so as to bring out a finding's harm."""

    result: WitnessResult
    text: str


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str  # One line that stands alone: summaries and annotations show little else.
    location: Location  # The line to blame.
    evidence: tuple[Evidence, ...] = ()
    why: str = ""
    fix: str = ""
    related: Location | None = None  # The second line of a pair, such as a race's earlier access.
    count: int = 1
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON types only.
    enforced: bool = False  # An error whatever the severities, suppressions and baseline say.
    silenced: str = ""  # What silences it, if anything does.
    silenced_reason: str = ""  # The reason that the user gave there.
    fix_at: Location | None = None  # The line to mend, if that is not `location`.
    witness: Witness | None = None
    # The plugin fills in the rest.
    check: str = ""
    nodeid: str = ""
    severity: Severity = "error"
    help: str = ""
    scopes: tuple[str, ...] = ()  # For `location` and `related`: a full name such as "Model.forward".

    @property
    def fails(self) -> bool:
        return self.severity == "error" and not self.silenced

    @property
    def cause(self) -> tuple[str, str, str]:
        """The rule and the pair of lines: what the findings of one bug share, whatever test meets it."""
        return self.rule, str(self.location), str(self.related or "")

    @property
    def bug(self) -> tuple[str, str, str]:
        """Like `cause`, but the same for all the lines that one fix mends. Reports show each bug once."""
        return self.rule, str(self.fix_at or self.location), str(self.related or "")

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        data["evidence"] = [{**part, "stack": list(part["stack"])} for part in data["evidence"]]
        data["scopes"] = list(self.scopes)
        location = data.pop("location")
        for key in ("fix_at", "witness"):
            if not data[key]:
                del data[key]
        return {"rule": self.rule, "severity": self.severity, "nodeid": self.nodeid, **location, **data}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        nested = {
            "location": from_fields(Location, data),
            "related": from_fields(Location, data["related"]) if data.get("related") else None,
            "fix_at": from_fields(Location, data["fix_at"]) if data.get("fix_at") else None,
            "witness": from_fields(Witness, data["witness"]) if data.get("witness") else None,
            "scopes": tuple(data.get("scopes", ())),
            "evidence": tuple(
                Evidence(part["title"], tuple(from_fields(Location, frame) for frame in part["stack"]))
                for part in data.get("evidence", ())
            ),
        }
        return from_fields(cls, {**data, **nested})


@dataclass(frozen=True)
class Unchecked:
    """Something that a check could not judge. The test then never counts as clean."""

    reason: str
    # The plugin fills in the rest.
    check: str = ""
    nodeid: str = ""
    skips: bool = False  # Whatever came of this phase means nothing, so the test is skipped too.


@dataclass(frozen=True)
class Count:
    """A number for the summary. Counts of one check and name are added up over the run."""

    name: str
    value: int = 1
    check: str = ""


@dataclass(frozen=True)
class Deferred:
    """Work for the end of the run, handed to `Check.finish` in the process that reports."""

    data: Any  # JSON types only.
    check: str = ""
    nodeid: str = ""


Result = Finding | Unchecked | Count | Deferred

_PLAIN_RESULTS: dict[str, type[Unchecked | Count | Deferred]] = {
    "Unchecked": Unchecked,
    "Count": Count,
    "Deferred": Deferred,
}


def encode(result: Result) -> dict[str, Any]:
    data = result.to_json() if isinstance(result, Finding) else dict(vars(result))
    return {"type": type(result).__name__, "data": data}


def decode(encoded: Mapping[str, Any]) -> Result:
    if encoded["type"] == "Finding":
        return Finding.from_json(encoded["data"])
    return _PLAIN_RESULTS[encoded["type"]](**encoded["data"])
