"""What the webhook watches, and how it checks."""

from dataclasses import dataclass
from typing import Any, Literal

from repack.errors import UsageError
from repack.validate.finding import Stage

TargetOptions = dict[str, Any]
"""The keywords of `check` that name one target."""

GIGABYTE = 10**9
SECRET_VARIABLE = "WEBHOOK_SECRET"


@dataclass(frozen=True)
class WebhookSettings:
    watch: tuple[str, ...]
    targets: tuple[TargetOptions, ...] = ({},)
    depth: Stage = "weights"
    scheduler: str | None = None
    time_limit: int = 1200
    memory_limit: float = 16
    download_limit: float = 50
    settle: int = 5
    patience: int = 1800
    base: Literal["auto", "none"] = "auto"

    def __post_init__(self) -> None:
        from repack.hub.repo_name import is_owner, is_repo_id  # --help should not wait for it

        for name in self.watch:
            if not (is_owner(name) or is_repo_id(name)):
                raise UsageError(f"--watch takes an owner or owner/repo, not {name!r:.120}")
        if not (self.memory_limit > 0 and self.download_limit > 0):
            raise UsageError("--memory-limit and --download-limit must be positive numbers")

    def watches(self, repo_id: str) -> bool:
        repo_id = repo_id.lower()  # the Hub ignores case
        return any(name.lower() in (repo_id, repo_id.partition("/")[0]) for name in self.watch)
