"""A transformers model fed one layer at a time, for the probe and lm-eval."""
