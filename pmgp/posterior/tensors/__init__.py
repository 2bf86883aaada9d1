"""The posterior at symbolic inputs, as PyTensor graphs."""
