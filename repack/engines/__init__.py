"""GPUs and engine releases as data, and what a release does with a model."""
