"""What the Hub allows as the name of an owner or a repo."""

from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]


def is_owner(name: str) -> bool:
    return "/" not in name and _is_valid(name)


def is_repo_id(name: str) -> bool:
    return "/" in name and _is_valid(name)


def _is_valid(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True
