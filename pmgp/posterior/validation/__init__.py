"""Predictions of held-out rows, and posteriors with more or fewer rows than were fitted."""
