"""The rules `nan` and `overflow`: the call at which a non-finite value is born, and what becomes of it."""
