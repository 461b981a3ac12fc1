"""Bounds on untrusted input, each well above the largest real model."""

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
CONFIG_BYTES = 16 << 20
INDEX_BYTES = 256 << 20
JSON_DEPTH = 64
JSON_VALUES = 5_000_000
TENSORS = 1_000_000
MODULES = 250_000
LAYERS = 2_048
WIDTH = 1 << 24
ROWS = 1 << 32  # of an embedding, as n-gram tables have hundreds of millions
PATTERN_LENGTH = 4_096
PATTERNS = 4_096
PATTERN_SECONDS = 0.25  # on top of an allowance for each match
