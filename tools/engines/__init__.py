"""Installs releases of the engines, records what they do, and holds `check` to that."""
