"""The terms that add up to f: their names, groups, weights, effects and summary."""
