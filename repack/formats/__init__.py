"""One file per on-disk format, each to and from the one weight model."""
