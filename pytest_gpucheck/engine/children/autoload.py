"""Reaches a child that went round our `sitecustomize`, as after `export PYTHONPATH=.` or with `python -I`.

Every `import torch` calls this entry point, so it does nothing unless a run has named its folder.
"""

import contextlib
import os


def start() -> None:
    if folder := os.environ.get("GPUCHECK_CHILDREN"):
        with contextlib.suppress(Exception):  # It would fail the import.
            from pytest_gpucheck.engine.children import child

            child.start_late(folder)
