"""Reads C++ and CUDA files into tokens, names and functions."""
