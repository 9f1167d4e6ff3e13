"""Finds out what a model file is, without loading it. `python -m` runs it as a one-shot worker."""
