"""Runs a real engine's config, model construction and weight loading, with no GPU.

`client.py` is repack's side. The other modules run in a child, under the engine's own Python, and
import nothing but the engine and what it brings.
"""
