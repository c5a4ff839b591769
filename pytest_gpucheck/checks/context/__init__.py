"""Finds the tests that do not leave torch and the CUDA context as they found them."""
