"""Explain a rule: its cause, an example and the fix."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="With none, the rules are listed.")


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.engine import registry
    from pytest_gpucheck.reporting import manual
    from pytest_gpucheck.settings.settings import BadSetting, unknown_name

    rules = {rule.name: (check.name, rule) for check in registry.check_classes() for rule in check.rules}
    if not arguments.rule:
        for check, rule in rules.values():
            print(f"{rule.name:<22} {check:<11} {rule.severity:<8} {rule.summary}")
        return 0
    if arguments.rule.lower() not in rules:
        raise BadSetting(unknown_name("rule", arguments.rule, rules))
    check, rule = rules[arguments.rule.lower()]
    print(f"{rule.name}: {rule.summary}\n\n{manual.explanation(check, rule.name)}")
    return 0
