"""The base that a pushed model is compared with."""

from repack.checkpoint.card import base_in_card
from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.remote import RemoteStore, look_up
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.errors import RepackError, UsageError
from repack.model.model import read_model
from repack.model.opening import open_sound


def find_base(pushed: Checkpoint) -> tuple[Checkpoint | None, tuple[str, ...]]:
    """The headers of the base that a quantized model's card names, or a note on why not."""
    try:
        name = base_in_card(pushed.store)
    except UsageError:
        return None, ()
    if not read_model(pushed).method.raw:  # the card of a fine-tune names a base too
        return None, ()
    try:
        repo = look_up(name, None)
        if not repo.private or _may_show_private(pushed.store.label, repo.repo_id):
            base = read_checkpoint(RemoteStore(repo.repo_id, repo.commit))
            return open_sound(base).checkpoint, ()
    except HubUnavailableError:
        raise
    except RepackError:
        pass
    return None, (f"It was not compared with its base, as {name} is missing, closed or damaged.",)


def _may_show_private(pushed: str, base: str) -> bool:
    """A report tells of the base, so whoever can push must not learn of any repo the token sees."""
    owners = {name.partition("/")[0].lower() for name in (pushed, base)}
    return len(owners) == 1 and look_up(pushed, None).private
