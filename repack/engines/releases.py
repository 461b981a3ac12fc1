"""A release of an engine, as the user names it."""

import re
from dataclasses import dataclass
from functools import cache

from repack import wording
from repack.engines.chips import Platform
from repack.engines.features import ALWAYS, HEAD_DIM_KEY, NEVER, Span, Version
from repack.engines.profiles.profile import (
    OWN_HEAD_SIZE,
    Profile,
    Row,
    family_row,
    find_profile,
    recorded_numbers,
)
from repack.errors import UsageError
from repack.model.architecture import Architecture

VLLM, SGLANG = "vllm", "sglang"
TITLES = {VLLM: "vLLM", SGLANG: "SGLang"}
"""Each engine, by the name of its package. The first is the default."""

_OLDEST: dict[str, Version] = {VLLM: (0, 5, 0), SGLANG: (0, 3, 0)}
_ENGINE = re.compile(
    rf"({'|'.join(TITLES)})?\s*"
    r"(?:(?:==?|@|-)?\s*v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?([.+a-z][\w.+]{0,40})?)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Release:
    engine: str
    version: Version
    suffix: str = ""

    def has(self, span: Span) -> bool:
        return span.in_sglang if self.engine == SGLANG else span.first <= self.version <= span.last

    def lacks(self, span: Span, what: str) -> str:
        """A sentence that says which releases have `what`, as this one does not."""
        if self.engine == SGLANG or span.first == NEVER:
            return f"{self} does not support {what}."
        if self.version > span.last:
            return f"{self} does not support {what}; {dotted(span.last)} was the last that did."
        return f"{self} does not support {what}, which needs {dotted(span.first)} or later."

    def stops_with(self, **errors: str) -> str:
        """A sentence that quotes the error, if it is given for this engine."""
        error = errors.get(self.engine)
        return f'{self.title} stops with "{error}".' if error else f"{self.title} refuses that."

    @property
    def title(self) -> str:
        return TITLES[self.engine]

    @property
    def number(self) -> str:
        return dotted(self.version) + self.suffix

    @property
    def requirement(self) -> str:
        """What `--engine` calls it."""
        return self.engine if self == newest(self.engine) else f"{self.engine}=={self.number}"

    @property
    def profile(self) -> Profile | None:
        """None if it was never run. A build for another CUDA, as `+cu128`, is the same release."""
        return find_profile(self.engine, self.number.partition("+")[0])

    def family_row(self, model_type: str, platform: Platform = "CUDA") -> Row | None:
        """What failed for that family, or None if it was not seen to run at all."""
        return self.profile.get(family_row(model_type, platform)) if self.profile else None

    @property
    def nearest_recorded(self) -> "Release":
        def distance(other: Release) -> list[int]:
            return [abs(a - b) for a, b in zip(other.version, self.version, strict=True)]

        releases = recorded_releases(self.engine)
        return (
            releases[-1]
            if self.version > releases[-1].version
            else min(releases[::-1], key=distance)
        )

    def __str__(self) -> str:
        return f"{self.title} {self.number}"


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


@cache
def recorded_releases(engine: str) -> list[Release]:
    """Oldest first."""
    return [parse_release(f"{engine}=={number}") for number in recorded_numbers(engine)]


def newest(engine: str = VLLM) -> Release:
    """The newest release that was run, which is the default."""
    return recorded_releases(engine)[-1]


def parse_release(engine: str) -> Release:
    """The release named by `sglang` or `vllm==0.5.4`."""
    match = _ENGINE.fullmatch(str(engine).strip().lower())
    if not match or not match[0]:
        raise UsageError(
            f"--engine must be {wording.listing(TITLES, 'or')}, or a release like vllm==0.26.0, "
            f"not {engine!r:.60}"
        )
    name = match[1] or VLLM
    if match[2] is None:
        return newest(name)
    release = Release(name, (int(match[2]), int(match[3]), int(match[4] or 0)), match[5] or "")
    if release.version < _OLDEST[name]:
        raise UsageError(
            f"--engine: {release} is older than any that repack knows ({dotted(_OLDEST[name])})"
        )
    return release


def reads_head_dim(architecture: Architecture, release: Release) -> bool:
    """Whether the release takes the head size from the config, so that heads can be added."""
    span = HEAD_DIM_KEY.get(architecture.model_type, ALWAYS)
    is_ignored = architecture.axes.head_dim_key in architecture.model_class.ignored_keys
    row = release.family_row(architecture.model_class.model_type)
    if row is not None and release != newest():
        return OWN_HEAD_SIZE not in row
    return release.has(span) and not is_ignored
