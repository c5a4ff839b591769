"""A static scan of CUDA sources for kernel launches. Only `plugin` imports pytest, and nothing torch."""
