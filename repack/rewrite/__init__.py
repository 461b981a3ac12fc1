"""The planner, the transforms and the proof."""
