"""Finds where NaN and infinity are born, and checks watchpoints on named tensors."""
