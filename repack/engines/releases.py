"""A release of vLLM, as the user names it."""

import re
from dataclasses import dataclass

from repack.engines.features import HEAD_DIM_KEY, NEWEST, OLDEST, Span, Version
from repack.errors import UsageError
from repack.model.architecture import Architecture

_ENGINE = re.compile(
    r"(?:vllm)?\s*(?:(?:==?|@|-)?\s*v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?([.+a-z][\w.+]{0,40})?)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Release:
    version: Version = NEWEST
    suffix: str = ""

    def has(self, span: Span) -> bool:
        return span.first <= self.version <= span.last

    def lacks(self, span: Span, what: str) -> str:
        """A sentence that says which releases have `what`, as this one does not."""
        if self.version > span.last:
            return f"{self} does not support {what}; {dotted(span.last)} was the last that did."
        return f"{self} does not support {what}, which needs {dotted(span.first)} or later."

    @property
    def number(self) -> str:
        return dotted(self.version) + self.suffix

    def __str__(self) -> str:
        return f"vLLM {self.number}"


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def parse_release(engine: str) -> Release:
    """The release named by `vllm` or `vllm==0.5.4`."""
    match = _ENGINE.fullmatch(str(engine).strip().lower())
    if not match or not match[0]:
        raise UsageError(
            f"--engine must be vllm, or a release like vllm==0.5.4, not {engine!r:.60}"
        )
    if match[1] is None:
        return Release()
    release = Release((int(match[1]), int(match[2]), int(match[3] or 0)), match[4] or "")
    if release.version < OLDEST:
        raise UsageError(
            f"--engine: {release} is older than any that repack knows ({dotted(OLDEST)})"
        )
    return release


def reads_head_dim(architecture: Architecture, release: Release) -> bool:
    """Whether the release takes the head size from the config, so that heads can be added."""
    span = HEAD_DIM_KEY.get(architecture.model_type, Span())
    is_ignored = architecture.axes.head_dim_key in architecture.model_class.ignored_keys
    return release.has(span) and not is_ignored
