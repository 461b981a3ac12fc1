"""Lazy views of a weight, each written once for all formats. Building one reads no values."""
