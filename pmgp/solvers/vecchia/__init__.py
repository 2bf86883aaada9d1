"""The nearest-neighbour approximation, which runs only when a user names it."""
