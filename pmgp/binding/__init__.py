"""A GP bound to its data, and the values that a trace or a point has for it."""
