"""The built-in checks, a package each. None imports another."""
