"""Decides what `fix` will do, from headers alone.

`search` tries `choices` on the `source_index`. Each gives a `draft` with its `config`, which the
engine judges. `plan` holds the cheapest that passes, and `steps` puts it in words.
"""
