"""Compares two checkpoints through their readers alone. It shares no code with the transforms."""
