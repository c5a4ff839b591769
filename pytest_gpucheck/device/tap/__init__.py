"""Observes operators, allocations and waits on a real or simulated GPU, and changes none of them."""
