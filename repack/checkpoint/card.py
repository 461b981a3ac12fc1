"""A model card's text, and the base that its metadata names."""

import re
from contextlib import suppress

from repack.checkpoint.json_file import Json, read_file
from repack.checkpoint.manifest import CARD
from repack.checkpoint.store import Store
from repack.errors import CheckpointError, UsageError

WRITE_A_CARD = "`repack check --markdown` prints a section for it."

_FRONT_MATTER = re.compile(r"\A\s*---[ \t\r]*\n(.*?)\n---", re.DOTALL)
_REPO_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_MOST_METADATA = 100_000


def card_text(store: Store) -> str | None:
    with suppress(CheckpointError):
        if CARD in store.files:
            return read_file(store, CARD).decode("utf-8-sig", "replace")
    return None


def card_digest(card: str) -> str:
    """`fix` records it, so that `upload` can tell a card that nobody has brought up to date."""
    import hashlib

    return hashlib.sha256(card.encode()).hexdigest()


def card_metadata(card: str) -> Json:
    """Nothing if it has none that can be read."""
    import yaml

    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if (match := _FRONT_MATTER.match(card)) and len(match[1]) <= _MOST_METADATA:
            metadata = yaml.safe_load(match[1])
            return metadata if isinstance(metadata, dict) else {}
    return {}


def stated_bases(metadata: Json) -> list[str]:
    stated = metadata.get("base_model")
    names = stated if isinstance(stated, list) else [stated]
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def base_in_card(store: Store) -> str:
    """The repo that the model was quantized from. A card is untrusted, so never a path."""
    if (card := card_text(store)) is None:
        raise UsageError(f"--base auto: {store.label} has no {CARD} to name its base")
    metadata, lead = card_metadata(card), f"--base auto: the {CARD} of {store.label}"
    names, relation = stated_bases(metadata), metadata.get("base_model_relation")
    if len(names) != 1:
        raise UsageError(f"{lead} names {len(names) or 'no'} base_model{'s' if names else ''}")
    if not _REPO_ID.fullmatch(names[0]):
        raise UsageError(f"{lead} gives {names[0]!r:.120} as base_model, which is no Hub id")
    if isinstance(relation, str) and relation != "quantized":
        raise UsageError(f"{lead} has {relation!r:.40} as base_model_relation, not 'quantized'")
    return names[0]
