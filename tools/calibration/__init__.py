"""Measures the probe and the comparison with the base on real models, for docs/accuracy.md."""
