"""The solver for rows with equal inputs, around any solver for the distinct ones."""
