"""The linear-time solver for ExpQuad on one input."""
