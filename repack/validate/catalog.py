"""Every rule there is. Importing this module loads the files in `rules/`."""

import importlib
import pkgutil

from repack.validate import rules
from repack.validate.finding import STAGES
from repack.validate.rule import RULES, Rule

for _topic in pkgutil.iter_modules(rules.__path__):
    importlib.import_module(f"{rules.__name__}.{_topic.name}")


def all_rules() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: (STAGES.index(rule.stage), rule.code))
