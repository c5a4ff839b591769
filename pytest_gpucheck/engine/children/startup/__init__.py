"""This folder goes first on the PYTHONPATH of children, so it holds nothing but `sitecustomize`."""
