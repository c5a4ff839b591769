"""Races between CUDA streams, with the caching allocator, and with the host."""
