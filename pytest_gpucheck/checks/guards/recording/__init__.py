"""Watches torch trace, and writes down what is to be proved as plain data."""
