"""A field on areas, by an exact sparse factor."""
