"""The value scan: every stored number, read as raw bits on all cores."""
