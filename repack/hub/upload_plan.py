"""Works out what one upload adds to a repo and deletes, and what the repo will then hold."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from repack import wording
from repack.checkpoint.checkpoint import Checkpoint, read_index
from repack.checkpoint.header import read_header
from repack.checkpoint.json_file import Json
from repack.checkpoint.manifest import (
    INDEX,
    QUANTIZATION_CONFIGS,
    SINGLE_FILE,
    Manifest,
    is_consolidated,
    is_hidden,
    is_numbered_shard,
)
from repack.checkpoint.remote import RemoteStore, look_up
from repack.checkpoint.remote_calls import HubNotFoundError
from repack.checkpoint.store import JoinedStore, MemoryStore, Store
from repack.checkpoint.writer import index_of
from repack.errors import CheckpointError
from repack.hub.selection import left_behind
from repack.report.document import Block, Bullets, Facts


@dataclass(frozen=True)
class UploadPlan:
    repo_id: str
    parent_commit: str | None
    """The commit that the plan was made against, or None if the repo is to be created."""

    private: bool
    create_pr: bool
    add: Mapping[str, int]
    delete: tuple[str, ...]
    keep: tuple[str, ...]
    """Files of the repo that the commit does not touch."""

    left_behind: tuple[str, ...]
    new_index: bytes | None = None
    """An index that the folder lacks, without which vLLM would load other files as well."""

    def to_dict(self) -> Json:
        return {
            "new_repo": self.parent_commit is None,
            "private": self.private,
            "create_pr": self.create_pr,
            "add": dict(self.add),
            "delete": list(self.delete),
            "keep": list(self.keep),
            "left_behind": list(self.left_behind),
        }

    def blocks(self) -> list[Block]:
        age = "existing" if self.parent_commit else "new"
        total = wording.size(sum(self.add.values()))
        rows = [
            ("repo", f"{self.repo_id} ({age}, {'private' if self.private else 'public'})"),
            ("commit", "a pull request" if self.create_pr else "to main"),
            ("add", f"{wording.count(len(self.add), 'file')}, {total}: {_names(self.add)}"),
            ("keep", _names(self.keep)),
            ("left behind", _names(self.left_behind)),
        ]
        if self.new_index:
            rows.append(("note", f"{INDEX} is added, so that engines load no other weight file."))
        if self.left_behind:
            rows.append(("note", "To send a file that is left behind, add --include GLOB."))
        return [
            Bullets("Delete from the repo, as the new weights replace them", self.delete),
            Facts([row for row in rows if row[1]], "Upload"),
        ]


def plan_upload(
    local: Checkpoint, sent: Collection[str], repo_id: str, *, create_pr: bool, public: bool
) -> tuple[UploadPlan, Store]:
    """The plan, and the repo's files as they will stand after the commit."""
    folder = local.store.folder
    assert folder
    try:
        repo = look_up(repo_id, None)
    except HubNotFoundError:
        repo = None
    remote = RemoteStore(repo.repo_id, repo.commit) if repo else MemoryStore(repo_id, {})
    replaced = _replaced_files(remote, local) if _has_weights(local, sent) else set()
    kept = [name for name in remote.tree if name not in sent and name not in replaced]

    homes: dict[str, Store] = dict.fromkeys(kept, remote) | dict.fromkeys(sent, local.store)
    new_index = None
    if local.shards and INDEX not in homes:
        loaded = Manifest([name for name in homes if not is_consolidated(name)]).engine_weights
        if set(loaded) - set(local.manifest.shards):
            new_index = index_of(local)
            homes[INDEX] = MemoryStore(INDEX, {INDEX: new_index})
    after = JoinedStore(local.store.label, homes, folder)
    plan = UploadPlan(
        repo_id=repo.repo_id if repo else repo_id,
        parent_commit=repo.commit if repo else None,
        private=repo.private if repo else not public,
        create_pr=create_pr,
        add={name: size for name, size in after.tree.items() if homes[name] is not remote},
        delete=tuple(sorted(replaced - homes.keys())),
        keep=tuple(name for name in kept if not is_hidden(name)),
        left_behind=tuple(left_behind(folder, sent)),
        new_index=new_index,
    )
    return plan, after


def _has_weights(local: Checkpoint, sent: Collection[str]) -> bool:
    """An adapter or a GGUF export is added beside a repo's weights, and replaces none."""
    return bool(local.manifest.shards) or any(fnmatchcase(n, "pytorch_model*.bin") for n in sent)


def _replaced_files(remote: Store, local: Checkpoint) -> set[str]:
    """The repo's model: its shards, their index and the configs that say how to decode them."""
    indexed: set[str] = set()
    if INDEX in remote.files:
        with suppress(CheckpointError):
            indexed = set(read_index(remote).values())
    old = Manifest(remote.tree.keys(), indexed)
    replaced = {name for name in (INDEX, *QUANTIZATION_CONFIGS) if name in remote.files}
    replaced.update(filter(_is_named_as_the_model, {*old.shards, *old.loose_shards}))
    modules = _modules(local.tensors)
    others = (name for name in old.shards if name not in replaced and not is_consolidated(name))
    return replaced | {name for name in others if _mostly_holds(remote, name, modules)}


def _is_named_as_the_model(name: str) -> bool:
    last = name.rpartition("/")[2]
    return name == SINGLE_FILE or (fnmatchcase(last, "model-[0-9]*") and is_numbered_shard(last))


def _mostly_holds(remote: Store, name: str, modules: set[str]) -> bool:
    """A draft model or an extra head may be in the old index, and the new weights lack it."""
    try:
        held = _modules(read_header(remote, name))
    except CheckpointError:
        return False
    return 2 * len(held & modules) > len(held)


def _modules(tensors: Collection[str]) -> set[str]:
    return {name.rpartition(".")[0] or name for name in tensors}


def _names(names: Collection[str]) -> str:
    return wording.listing(names, most=len(names))
