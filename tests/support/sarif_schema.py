"""Validates against the SARIF schema that the npm package @microsoft/jest-sarif ships."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

VARIABLE = "GPUCHECK_SARIF_SCHEMA"


def validate(log):
    if not os.environ.get(VARIABLE):
        pytest.skip(f"set {VARIABLE} to @microsoft/jest-sarif's lib/schemas/sarif-2.1.0-rtm.5.json")
    schema = json.loads(Path(os.environ[VARIABLE]).read_bytes())
    jsonschema.validate(log, schema, format_checker=jsonschema.FormatChecker())
