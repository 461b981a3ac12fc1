"""Bytes in and out: folders, Hub ranges, safetensors headers and the streaming writer."""
