"""Matches an engine's log to the rules that explain it."""

import re
from collections import deque
from functools import partial
from typing import BinaryIO

from repack.validate.catalog import all_rules
from repack.validate.rule import Rule

LONGEST_LINE = 1_000
MOST_MEBIBYTES = 16
MOST_LINES = 5_000
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}m")


def read_end(log: BinaryIO) -> str:
    """A server's log can be gigabytes long, and its failure comes last."""
    chunks = deque(iter(partial(log.read, 1 << 20), b""), MOST_MEBIBYTES)
    return b"".join(chunks).decode(errors="replace")


def match_log(text: str) -> list[Rule]:
    """The rules whose symptoms are in the log. Those with the longest, most telling ones lead."""
    log = _distinct_lines(text)
    scores = {
        rule.code: sum(len(symptom) for symptom in rule.symptoms if re.search(symptom, log))
        for rule in all_rules()
    }
    matched = (rule for rule in all_rules() if scores[rule.code])
    return sorted(matched, key=lambda rule: -scores[rule.code])


def _distinct_lines(text: str) -> str:
    """The end of the log, where the failure is, less the lines that every worker repeats."""
    lines = dict.fromkeys(line[:LONGEST_LINE] for line in _COLOURS.sub("", text).splitlines())
    return "\n".join(list(lines)[-MOST_LINES:])
