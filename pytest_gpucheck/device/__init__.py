"""The real or simulated GPU, and the tap that observes it."""
