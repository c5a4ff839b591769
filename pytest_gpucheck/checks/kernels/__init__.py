"""Bugs inside the user's own CUDA and Triton kernels, which the simulated GPU runs thread by thread."""
