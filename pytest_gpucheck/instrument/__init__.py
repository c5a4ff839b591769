"""Patches torch, and builds the native parts against it."""
