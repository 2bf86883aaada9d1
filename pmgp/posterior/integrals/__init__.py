"""The posterior of integrals of f over intervals."""
