"""The reports' settings. Every pytest run loads this module, so it imports little."""

from __future__ import annotations

from typing import Any

from pytest_gpucheck.settings.settings import Setting

JSON = Setting("gpucheck_json", "Write the findings to this JSON file.", "", metavar="PATH", is_path=True)
SARIF = Setting("gpucheck_sarif", "Write the findings to this SARIF file.", "", metavar="PATH", is_path=True)
HTML = Setting("gpucheck_html", "Write the findings to this HTML page.", "", metavar="PATH", is_path=True)
ANNOTATIONS = Setting(
    "gpucheck_annotations", "Print the findings as annotations for GitHub Actions.", False, "bool", metavar=""
)
SETTINGS: tuple[Setting[Any], ...] = (JSON, SARIF, HTML, ANNOTATIONS)
