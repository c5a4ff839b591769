"""Conditions on named tensors, checked while a test runs or on a dump."""
