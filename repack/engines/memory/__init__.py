"""What a model takes of each GPU's memory, and how much context that leaves."""
