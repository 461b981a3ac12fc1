"""From a config: which modules exist, their shapes, what is fused, and how each is stored."""
