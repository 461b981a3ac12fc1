"""The rules, one file to a topic. Each file here is found and loaded by `catalog`."""
