"""Removes each wait and `record_stream` from a library, one at a time, and says whether gpucheck notices.

python benchmarks/removed_waits.py FILE[:LINE]... -- PYTEST_ARGUMENT...
The files stay as they are: this module is also a pytest plugin, which drops the statement on import.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

ORDERS = re.compile(r"(^|\.)(wait|wait_stream|wait_event|synchronize|record_stream)$")


def waits(tree: ast.AST) -> list[ast.Expr]:
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    found = [
        s for s in statements if isinstance(s.value, ast.Call) and ORDERS.search(ast.unparse(s.value.func))
    ]
    return sorted(found, key=lambda statement: statement.lineno)


def remove_on_import(path: str, line: int, reached: str) -> None:
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if os.path.realpath(loader.path) != path:
            return original(loader, name)
        tree = ast.parse(Path(path).read_bytes())
        (statement,) = (wait for wait in waits(tree) if wait.lineno == line)
        statement.value = ast.parse("\n" * (line - 1) + f"open({reached!r}, 'w').close()", mode="eval").body
        return compile(tree, loader.path, "exec")

    SourceFileLoader.get_code = get_code


def findings(arguments: list[str], path: str = "", line: int = 0) -> set[tuple[str, str, str, int]] | None:
    """None if the removed statement never ran."""
    with tempfile.TemporaryDirectory() as scratch:
        report, reached = Path(scratch, "report.json"), Path(scratch, "reached")
        search = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        checking = ["--gpucheck", "--gpucheck-checks=races", f"--gpucheck-json={report}"]
        subprocess.run(
            [sys.executable, "-m", "pytest", "-premoved_waits", *checking, *arguments],
            env={**os.environ, "PYTHONPATH": search, "REMOVED_WAIT": json.dumps([path, line, str(reached)])},
            stdout=subprocess.DEVNULL,
        )
        found = json.loads(report.read_text())["findings"]
        ran = reached.exists() or not path
        return {(f["nodeid"], f["rule"], f["path"], f["line"]) for f in found} if ran else None


def main() -> None:
    split = [*sys.argv, "--"].index("--")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE[:LINE]")
    files, arguments = parser.parse_args(sys.argv[1:split]).files, sys.argv[split + 1 :]
    before = findings(arguments) or set()
    print(f"unchanged: {len(before)} findings", flush=True)
    for name, _, line in (file.partition(":") for file in files):
        for wait in waits(ast.parse(Path(name).read_bytes())):
            if line in ("", str(wait.lineno)):
                after = findings(arguments, os.path.realpath(name), wait.lineno)
                rules = ", ".join(sorted({rule for _, rule, _, _ in (after or set()) - before}))
                verdict = "never runs" if after is None else rules or "NOT REPORTED"
                print(f"{Path(name).name}:{wait.lineno} {ast.unparse(wait)}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
elif "REMOVED_WAIT" in os.environ:
    remove_on_import(*json.loads(os.environ["REMOVED_WAIT"]))
