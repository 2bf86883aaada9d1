"""Users' data as arrays of numbers. What a column, a row or a label means is settled once, here."""
