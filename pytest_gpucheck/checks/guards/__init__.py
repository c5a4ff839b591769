"""Proves that the guards of compiled and exported code imply what was decided while tracing."""
