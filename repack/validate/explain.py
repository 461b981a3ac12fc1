"""Matches an engine's log to the rules that explain it."""

import re
from typing import Any

from repack.validate.catalog import all_rules
from repack.validate.rule import Rule


def match_log(text: str) -> list[Rule[Any]]:
    return [rule for rule in all_rules() if any(re.search(s, text) for s in rule.symptoms)]
