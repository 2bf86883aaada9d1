"""Turns the public parts of a posterior into bytes and files, and back."""
