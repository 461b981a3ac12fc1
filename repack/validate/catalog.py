"""Every rule there is. Importing this module loads the files in `rules/`."""

import importlib
import pkgutil

from repack import wording
from repack.errors import UsageError
from repack.validate import rules
from repack.validate.finding import STAGES
from repack.validate.rule import RULES, Rule

for _topic in pkgutil.iter_modules(rules.__path__):
    importlib.import_module(f"{rules.__name__}.{_topic.name}")


def all_rules() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: (STAGES.index(rule.stage), rule.code))


def find_rule(code: str) -> Rule:
    """The rule that the user typed. Raises UsageError."""
    if rule := RULES.get(code.lower().replace("_", "-")):
        return rule
    near = wording.listing(wording.close_matches(code.lower(), RULES), "or")
    hint = f"Did you mean {near}?" if near else "`repack explain` lists them."
    raise UsageError(f"No rule has the code {code!r:.200}. {hint}")
