"""The kernel that vLLM gives a layer, one file for each family of schemes."""
