"""pytest's hooks: they run the engine around each test, and report at the end."""
