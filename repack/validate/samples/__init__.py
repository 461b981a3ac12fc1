"""Compares a model with its base by a few rows of every module, with no forward pass."""
