"""A toy check, which the tests add to the package as one folder."""
