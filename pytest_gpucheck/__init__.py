"""Turns GPU bugs in PyTorch code into pytest failures. Only the names listed here are public."""

from pytest_gpucheck.check import CannotStart, Check, Run, Test
from pytest_gpucheck.findings import Evidence, Finding, Location, Rule, Unchecked

__all__ = ["CannotStart", "Check", "Evidence", "Finding", "Location", "Rule", "Run", "Test", "Unchecked"]
