"""Wrappers for what bypasses both the dispatcher and the GPU trace. `feed.py` installs them."""
