"""Matches an engine's log to the rules that explain it."""

import re
from collections import deque
from functools import partial
from typing import BinaryIO

from repack.validate.catalog import all_rules
from repack.validate.rule import Rule
from repack.validate.symptoms import likely_codes

LONGEST_LINE = 1_000
MOST_MEBIBYTES = 16
MOST_LINES = 5_000
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}m")


def read_end(log: BinaryIO) -> str:
    """A server's log can be gigabytes long, and its failure comes last."""
    chunks = deque(iter(partial(log.read, 1 << 20), b""), MOST_MEBIBYTES)
    return b"".join(chunks).decode(errors="replace")


def match_log(text: str) -> list[Rule]:
    """The rules that could explain the log, the likeliest first."""
    log, rules = _distinct_lines(text), {rule.code: rule for rule in all_rules()}
    scores = {
        code: sum(len(symptom) for symptom in rule.symptoms if re.search(symptom, log))
        for code, rule in rules.items()
    }
    # Of a rule's own symptoms, the longer is the more telling.
    own = sorted(filter(scores.get, rules), key=lambda code: -scores[code])
    matched = [rules[code] for code in dict.fromkeys([*likely_codes(log), *own])]
    return sorted(matched, key=lambda rule: rule.code.startswith("slow-"))


def _distinct_lines(text: str) -> str:
    """The end of the log, where the failure is, less the lines that every worker repeats."""
    lines = dict.fromkeys(line[:LONGEST_LINE] for line in _COLOURS.sub("", text).splitlines())
    return "\n".join(list(lines)[-MOST_LINES:])
