"""Works out what one upload adds to a repo, and which of the repo's files must go."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from repack import wording
from repack.checkpoint.checkpoint import ADAPTER_CONFIG, INDEX
from repack.checkpoint.json_file import Json
from repack.checkpoint.remote import list_files, look_up
from repack.checkpoint.remote_calls import HubNotFoundError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.report.document import Block, Bullets, Facts

_SHADOWS = (INDEX, ADAPTER_CONFIG, "hf_quant_config.json", *SIDE_CONFIGS)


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
    """Files of the repo that the folder lacks, and that do not shadow its weights."""

    left_behind: tuple[str, ...]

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
        return [
            Bullets("Delete from the repo, as they would shadow the new weights", self.delete),
            Facts([row for row in rows if row[1]], "Upload"),
        ]


def plan_upload(
    folder: Path, files: Mapping[str, Path], repo_id: str, *, create_pr: bool, public: bool
) -> UploadPlan:
    try:
        repo = look_up(repo_id, None)
    except HubNotFoundError:
        repo = None
    remote = list_files(repo.repo_id, repo.commit) if repo else {}
    others = [name for name in remote if name not in files and not name.startswith(".")]
    stale = [name for name in others if _shadows(name)] if _has_weights(files) else []
    taken = {name.partition("/")[0] for name in files}
    return UploadPlan(
        repo_id=repo.repo_id if repo else repo_id,
        parent_commit=repo.commit if repo else None,
        private=repo.private if repo else not public,
        create_pr=create_pr,
        add={name: path.stat().st_size for name, path in files.items()},
        delete=tuple(stale),
        keep=tuple(name for name in others if name not in stale),
        left_behind=tuple(sorted({path.name for path in folder.iterdir()} - taken)),
    )


def _shadows(name: str) -> bool:
    """Loaders prefer safetensors, may read every such file, and obey these configs on sight."""
    return name.endswith(".safetensors") or name in _SHADOWS


def _has_weights(names: Collection[str]) -> bool:
    """An adapter or a GGUF export is added beside a repo's weights, and replaces none."""
    top = [name for name in names if "/" not in name and not name.startswith("adapter_")]
    return any(
        name.endswith(".safetensors") or fnmatchcase(name, "pytorch_model*.bin") for name in top
    )


def _names(names: Collection[str]) -> str:
    return wording.listing(names, most=24)
