"""Finds the checks and drives them, in a test's process, in its children and in scripts."""
