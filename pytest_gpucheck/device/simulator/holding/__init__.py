"""Runs queued work as late as CUDA allows. `device/simulation.py` switches it on."""
