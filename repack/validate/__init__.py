"""The rules, the value scan and the probe."""
