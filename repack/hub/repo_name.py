"""What the Hub allows as the name of an owner or a repo."""

import re

_PART = re.compile(r"(?!.*(\.\.|--))\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)


def is_owner(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def is_repo_id(name: str) -> bool:
    owner, _, repo = name.partition("/")
    return is_owner(owner) and _PART.fullmatch(repo) is not None
