"""Matches an engine's log to the rules that explain it."""

import re
from typing import Any

from repack.validate.catalog import all_rules
from repack.validate.rule import Rule

LONGEST_LINE = 1_000
MOST_LINES = 5_000
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}m")


def match_log(text: str) -> list[Rule[Any]]:
    """The rules whose symptoms are in the log. The more of the log a rule explains, the earlier."""
    log = _distinct_lines(text)
    explained = {}
    for rule in all_rules():
        matches = (re.search(symptom, log) for symptom in rule.symptoms)
        if length := sum(len(match[0]) for match in matches if match):
            explained[rule.code] = length, rule
    return [rule for _, rule in sorted(explained.values(), key=lambda pair: -pair[0])]


def _distinct_lines(text: str) -> str:
    """The end of the log, where the failure is, less the lines that every worker repeats."""
    lines = dict.fromkeys(line[:LONGEST_LINE] for line in _COLOURS.sub("", text).splitlines())
    return "\n".join(list(lines)[-MOST_LINES:])
