"""Finds ranks that disagree about their NCCL calls, or wait for each other for ever."""
