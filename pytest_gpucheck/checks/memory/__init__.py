"""Memory that nothing wrote, that a graph has lost, or that an operator writes against its schema."""
