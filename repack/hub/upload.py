"""Checks a folder, and publishes it in one commit only if it passes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from repack import api, wording
from repack.checkpoint.checkpoint import CONFIG, INDEX
from repack.checkpoint.folder import shareable_files
from repack.checkpoint.json_file import Json
from repack.checkpoint.remote_calls import HubUnavailableError, call_hub
from repack.checkpoint.source import Source, expand_home, open_checkpoint
from repack.errors import HubError, SourceError, UsageError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.hub.repo_name import is_repo_id
from repack.hub.upload_plan import UploadPlan, plan_upload
from repack.report.check import Report
from repack.report.document import Document, Toned
from repack.report.result import SCHEMA, Result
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

    @property
    def uploaded(self) -> bool:
        return self.url is not None

    def to_dict(self) -> Json:
        return {
            "schema": SCHEMA,
            "verdict": self.report.verdict,
            "uploaded": self.uploaded,
            "repo_id": self.repo_id,
            "url": self.url,
            "plan": self.plan.to_dict() if self.plan else None,
            "check": self.report.to_dict(),
        }

    def document(self) -> Document:
        check = self.report.document()
        blocks = [*check.blocks, *(self.plan.blocks() if self.plan else ())]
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
    allow_incomplete: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    public: bool = False,
    on_plan: Callable[[Document], None] | None = None,
    progress: Progress = no_progress,
    **check_options: Any,
) -> UploadResult:
    """Upload the folder `source` if `check`, given `depth` and `check_options`, passes it.

    A new repo is private unless `public`; an existing one keeps its visibility. `on_plan` is
    shown the findings and the plan before anything is written.
    """
    if not is_repo_id(repo_id):
        raise UsageError(f"REPO_ID must be a Hub id such as org/name, not {repo_id!r:.120}")
    folder = _find_folder(source)
    files = shareable_files(folder)
    _require_whole_model(folder, files)
    if not dry_run:
        call_hub(repo_id, HfApi().whoami)  # a bad token should not cost a whole probe

    stamps = _stamps(files)
    report = api.check(source, depth=depth, progress=progress, **check_options)
    if report.verdict == "fail" or (report.verdict == "incomplete" and not allow_incomplete):
        return UploadResult(repo_id, report)

    def require_unchanged() -> None:
        if _stamps(shareable_files(folder)) != stamps:
            raise SourceError(
                f"{report.source} changed after its check began. Nothing was uploaded."
            )

    require_unchanged()
    plan = plan_upload(folder, files, repo_id, create_pr=create_pr, public=public)
    result = UploadResult(plan.repo_id, report, plan)
    if dry_run:
        return result
    if on_plan:
        on_plan(replace(result.document(), verdict=None))
    additions = _send_files(plan, files)
    require_unchanged()
    return replace(result, url=_commit(plan, additions, report))


def _find_folder(source: Source) -> Path:
    label = os.fspath(source)
    folder = expand_home(label)
    if not label or not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises on a long name)
        raise SourceError(f"{label} is not a folder. upload takes a checkpoint's folder.")
    return folder


def _require_whole_model(folder: Path, files: Mapping[str, Path]) -> None:
    """What is published must be what was checked."""
    checkpoint = open_checkpoint(folder)
    checked = (
        name
        for name in checkpoint.store.files
        if name in checkpoint.shards
        or name in (CONFIG, INDEX, *SIDE_CONFIGS)
        or name.startswith("tokenizer")
    )
    if strays := [name for name in checked if name not in files]:
        raise UsageError(
            f"{folder}: links that lead out of the folder are never uploaded, but the model "
            f"needs {wording.listing(strays)}. Replace each link with a copy."
        )


def _stamps(files: Mapping[str, Path]) -> dict[str, tuple[int, int, int]]:
    stats = {name: path.stat() for name, path in files.items()}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _send_files(plan: UploadPlan, files: Mapping[str, Path]) -> list[CommitOperationAdd]:
    """Put the large files in the Hub's storage, where nobody sees them before the commit."""
    hub = HfApi()
    try:
        additions = [CommitOperationAdd(name, path.absolute()) for name, path in files.items()]
    except OSError as error:
        raise SourceError(f"{error.filename}: {error.strerror}") from None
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
    call_hub(plan.repo_id, send)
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
        return call_hub(plan.repo_id, commit, repeatable=False)
    except HubUnavailableError as error:
        if error.turned_away:
            raise
        raise HubError(
            f"{error} The commit may have landed all the same, so look at the repo first."
        ) from error
