"""Seeded edits of healthy checkpoints, judged by `check` and by real vLLM."""
