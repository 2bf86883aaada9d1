"""Means, bands and draws of f, or of new observations, at new inputs."""
