"""Decides what a finding means: its severity, and whether a suppression or the baseline covers it."""
