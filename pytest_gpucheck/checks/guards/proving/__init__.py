"""Decides obligations. Imports neither torch nor pytest."""
