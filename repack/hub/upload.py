"""Checks a folder, and publishes it in one commit only if it passes."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from repack import api, limits, wording
from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.json_file import Json, read_file
from repack.checkpoint.manifest import CARD, INDEX
from repack.checkpoint.remote_calls import HubUnavailableError, call_hub
from repack.checkpoint.source import Source, expand_home
from repack.checkpoint.store import FolderStore, JoinedStore, Store
from repack.errors import HubError, SourceError, UsageError
from repack.hub.card import card_advice, read_card, require_hub_accepts
from repack.hub.repo_name import is_repo_id
from repack.hub.secrets import refuse_secrets
from repack.hub.selection import select_files
from repack.hub.upload_plan import UploadPlan, plan_upload
from repack.model.side_files import CHAT_TEMPLATE, SideFiles
from repack.report.check import Report
from repack.report.document import Bullets, Document, Toned
from repack.report.result import STAMP, Result
from repack.validate.finding import Stage
from repack.workers import Progress, no_progress

# Overrides the repo's .gitignore, which could silently drop a shard from the commit.
_IGNORE_NOTHING = "#\n"


@dataclass(frozen=True, repr=False)
class UploadResult(Result):
    repo_id: str
    report: Report
    plan: UploadPlan | None = None
    """None if the check's verdict stopped the upload."""

    url: str | None = None
    """The commit or the pull request."""

    @cached_property
    def notes(self) -> list[str]:
        advice = self.plan and card_advice(self.report, is_sent=CARD in self.plan.add)
        return [advice] if advice else []

    @property
    def uploaded(self) -> bool:
        return self.url is not None

    def to_dict(self) -> Json:
        return {
            **STAMP,
            "verdict": self.report.verdict,
            "uploaded": self.uploaded,
            "repo_id": self.repo_id,
            "url": self.url,
            "plan": self.plan.to_dict() if self.plan else None,
            "notes": self.notes,
            "check": self.report.to_dict(),
        }

    def document(self) -> Document:
        check = self.report.document()
        blocks = [*check.blocks, *(self.plan.blocks() if self.plan else ())]
        blocks.append(Bullets("Model card", self.notes))
        assert check.verdict is not None
        verdict = Toned(f"{check.verdict.text} {self._ending()}", check.verdict.tone)
        return Document(f"repack upload {self.report.source} {self.repo_id}", verdict, blocks)

    def _ending(self) -> str:
        if self.url:
            return f"Uploaded: {self.url}"
        if self.plan:
            return "Dry run: nothing was uploaded."
        if self.report.verdict == "incomplete":
            return "Nothing was uploaded. To upload it anyway, add --allow-incomplete."
        return "Nothing was uploaded."


def upload(
    source: Source,
    repo_id: str,
    *,
    depth: Stage = "probe",
    include: str | Sequence[str] = (),
    allow_incomplete: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    public: bool = False,
    on_plan: Callable[[Document], None] | None = None,
    progress: Progress = no_progress,
    **check_options: Any,
) -> UploadResult:
    """Upload the folder `source` if `check`, given `depth` and `check_options`, passes the repo
    as it will then stand.

    It sends the model, its card and its licence, and the files that a pattern of `include`
    matches. A new repo is private unless `public`; an existing one keeps its visibility.
    `on_plan` is shown the findings and the plan before anything is written.
    """
    folder = _find_folder(source)
    if not is_repo_id(repo_id):
        raise UsageError(f"REPO_ID must be a Hub id such as org/name, not {repo_id!r:.120}")
    local = read_checkpoint(FolderStore(folder, os.fspath(source)))
    sent = select_files(local, [include] if isinstance(include, str) else include)
    stamps = _stamps(folder, sent)
    refuse_secrets(local.store, sent)
    if not dry_run:
        call_hub(repo_id, HfApi().whoami)  # a bad token should not cost a whole probe

    plan, after = plan_upload(local, sent, repo_id, create_pr=create_pr, public=public)
    report = _check(after, plan, depth, progress=progress, **check_options)
    if report.verdict == "fail" or (report.verdict == "incomplete" and not allow_incomplete):
        return UploadResult(repo_id, report)
    _refuse_overridden_template(local.store, after, plan)

    def require_unchanged() -> None:
        if _stamps(folder, sent) != stamps:
            raise SourceError(
                f"{report.source} changed after its check began. Nothing was uploaded."
            )

    require_unchanged()
    result = UploadResult(plan.repo_id, report, plan)
    if dry_run:
        return result
    if CARD in sent:
        require_hub_accepts(read_card(local.store), local.store.label, plan.repo_id)
    if on_plan:
        on_plan(replace(result.document(), verdict=None))
    additions = _send_files(plan, folder, sent)
    require_unchanged()
    return replace(result, url=_commit(plan, additions, report))


def _find_folder(source: Source) -> Path:
    label = os.fspath(source)
    folder = expand_home(label)
    if not label or not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises on a long name)
        raise SourceError(f"{label} is not a folder. upload takes a checkpoint's folder.")
    return folder


def _check(after: Store, plan: UploadPlan, depth: Stage, **options: Any) -> Report:
    checkpoint = read_checkpoint(after)
    if elsewhere := [name for name in checkpoint.shards if name not in plan.add]:
        headers_only = read_checkpoint(_with_folder(None, after))
        gap = f"{wording.listing(elsewhere)} is in the repo, and not in the folder"
        return api.check(headers_only, depth="headers", **options).stopped_short(depth, gap)
    if depth != "probe" or options.get("scheduler"):  # a cluster sees only the folder itself
        return api.check(checkpoint, depth=depth, **options)
    with _with_kept_tokenizer(checkpoint, plan) as whole:
        return api.check(whole, depth=depth, **options)


@contextmanager
def _with_kept_tokenizer(checkpoint: Checkpoint, plan: UploadPlan) -> Iterator[Checkpoint]:
    """The probe has transformers read the tokenizer from a folder, so it needs them in one."""
    store = checkpoint.store
    kept = [name for name in checkpoint.manifest.tokenizer_files if name in plan.keep]
    if not kept:
        yield checkpoint
        return
    assert store.folder
    with tempfile.TemporaryDirectory() as scratch:
        for name in (*plan.add, *kept):
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in kept:
                path.write_bytes(read_file(store, name, limits.INDEX_BYTES))
            else:
                path.symlink_to(store.folder / name)
        yield read_checkpoint(_with_folder(Path(scratch), store))


def _with_folder(folder: Path | None, store: Store) -> Store:
    return JoinedStore(store.label, dict.fromkeys(store.tree, store), folder)


def _refuse_overridden_template(local: Store, after: Store, plan: UploadPlan) -> None:
    ours = SideFiles(local).chat_template
    if ours is not None and SideFiles(after).chat_template != ours:
        raise UsageError(
            f"{plan.repo_id} has another chat template, which loaders would prefer to this "
            f"folder's. Delete it there, or save the folder's as {CHAT_TEMPLATE}. "
            "Nothing was uploaded."
        )


def _stamps(folder: Path, names: Iterable[str]) -> list[tuple[int, int, int]]:
    try:
        stats = [(folder / name).stat() for name in names]
    except OSError as error:
        raise SourceError(f"{error.filename}: {error.strerror}. Nothing was uploaded.") from None
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _send_files(plan: UploadPlan, folder: Path, sent: Iterable[str]) -> list[CommitOperationAdd]:
    """Put the large files in the Hub's storage, where nobody sees them before the commit."""
    hub = HfApi()
    try:
        additions = [CommitOperationAdd(name, folder.absolute() / name) for name in sent]
    except OSError as error:
        raise SourceError(f"{error.filename}: {error.strerror}") from None
    if plan.new_index:
        additions.append(CommitOperationAdd(INDEX, plan.new_index))
    if plan.parent_commit is None:
        create = partial(hub.create_repo, plan.repo_id, private=plan.private)
        call_hub(plan.repo_id, create, repeatable=False)
    send = partial(
        hub.preupload_lfs_files,
        plan.repo_id,
        additions,
        create_pr=plan.create_pr,
        free_memory=False,
        gitignore_content=_IGNORE_NOTHING,
    )
    call_hub(plan.repo_id, send, slow=True)
    return additions


def _commit(plan: UploadPlan, additions: list[CommitOperationAdd], report: Report) -> str:
    deletions = [CommitOperationDelete(name) for name in plan.delete]
    ran = [stage for stage, status in report.stages.items() if status == "ran"]

    def commit() -> str:
        info = HfApi().create_commit(
            plan.repo_id,
            [*deletions, *additions],
            commit_message="Upload a checkpoint with repack",
            commit_description=(
                f"repack check: {report.verdict} for {report.target}. "
                f"Stages run: {wording.listing(ran) or 'none in full'}."
            ),
            create_pr=plan.create_pr,
            parent_commit=plan.parent_commit,
        )
        return info.pr_url or info.commit_url

    try:
        return call_hub(plan.repo_id, commit, repeatable=False, slow=True)
    except HubUnavailableError as error:
        if error.turned_away:
            raise
        raise HubError(
            f"{error} The commit may have landed all the same, so look at the repo first."
        ) from error
