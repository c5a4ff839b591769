"""The HTML report: one page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
from pathlib import Path

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy.results import Results, by_cause, other_lines, tests_of
from pytest_gpucheck.reporting import lanes, manual
from pytest_gpucheck.reporting.excerpts import excerpt
from pytest_gpucheck.reporting.terminal import misspelling

_PAGE = Path(__file__).parent / "page"
_OPEN_AT_FIRST = 10


def _diagram(finding: Finding) -> lanes.Diagram | None:
    try:
        return lanes.lay_out(finding.details["timeline"])
    except (LookupError, TypeError, AttributeError):  # It has none, or another check means something else.
        return None


def render(results: Results, root: Path | None = None) -> str:
    """With `root`, it shows the lines around each place."""
    # The manual's links lead to its other pages, which are not at hand.
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    for rule in ("link_open", "link_close"):
        markdown.add_render_rule(rule, lambda *_: "")
    explanations = {
        finding.rule: Markup(markdown.render(manual.explanation(finding.check, finding.rule)))
        for finding in {finding.rule: finding for finding in results.findings}.values()
    }
    script = (_PAGE / "report.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        results=results,
        groups=by_cause(results.findings),
        silenced=by_cause(results.silenced),
        explanations=explanations,
        open_at_first=_OPEN_AT_FIRST,
        diagram=_diagram,
        lanes=lanes,
        excerpt=lambda location: excerpt(location, root) if root else [],
        other_lines=other_lines,
        tests_of=tests_of,
        counted=counted,
        misspelling=misspelling,
        style=Markup((_PAGE / "report.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
