"""Checks the Python processes that a test starts, and hands their results to that test."""
