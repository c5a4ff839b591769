"""Follows a launch's status and stream through the project's control flow."""
