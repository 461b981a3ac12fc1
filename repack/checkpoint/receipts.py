"""The receipts that `fix` has left in a checkpoint."""

from contextlib import suppress

from repack.checkpoint.json_file import Json, read_json
from repack.checkpoint.manifest import RECEIPT
from repack.checkpoint.store import Store
from repack.errors import CheckpointError


def read_receipts(store: Store) -> list[Json]:
    """The oldest first. None if they cannot be read."""
    with suppress(CheckpointError):
        if RECEIPT in store.files:
            last = read_json(store, RECEIPT)
            before = last.pop("earlier", [])
            return [*(before if isinstance(before, list) else []), last]
    return []


def has_lossy_step(store: Store) -> bool:
    for receipt in read_receipts(store):
        match receipt:
            case {"steps": list(steps)} if any(_is_lossy(step) for step in steps):
                return True
    return False


def _is_lossy(step: object) -> bool:
    return isinstance(step, dict) and step.get("kind") == "lossy"
