"""CUDA extensions on the simulated GPU: `building` makes them hold PTX, and `loading` binds them to us."""
