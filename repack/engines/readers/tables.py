"""What each release of an engine registers, and what the libraries that it pins accept."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from repack.checkpoint.json_file import Json
from repack.engines.features import Version
from repack.engines.releases import SGLANG, VLLM, Release
from repack.model.accepted import Accepted
from repack.model.tables import GeneratedTable

GRID: dict[str, tuple[object, ...]] = {
    "strategy": (None, "tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"),
    "group_size": (None, -1, 0, 128),
    "block_structure": (None, [128, 128]),
    "dynamic": (False, True, "local"),
    "actorder": (None, False, "weight"),
}
"""The settings that compressed-tensors checks against each other, with the values tried."""


class Registry(msgspec.Struct, frozen=True):
    architectures: frozenset[str]
    suffixes: tuple[str, ...]
    """Endings of an architecture's name that it swaps for each other to find a class."""

    has_transformers_backend: bool
    model_types: frozenset[str]
    """Those that it has a config class of its own for."""

    activations: dict[str, str]
    """The architectures whose class takes only one activation."""

    embeddings: dict[str, Literal["never", "by class", "by name"]]
    """How a class's embedding is matched with the quantization config, where its source shows."""

    rope_types: frozenset[str]
    methods: frozenset[str]
    transformers: int
    """The major version that it runs on."""

    compressed_tensors: str | None


class Arguments(msgspec.Struct, frozen=True):
    """A release of compressed-tensors, as its `QuantizationArgs` judges a scheme."""

    accepted: dict[str, Accepted | None]
    forbids_other_keys: bool
    refusals: list[str]
    outcomes: list[int]
    """For each point of `GRID`, 0 or the number of its refusal, counted from 1."""


REGISTRIES = {
    VLLM: GeneratedTable(Path(__file__).with_name("registries.json.gz"), Registry),
    SGLANG: GeneratedTable(Path(__file__).with_name("sglang_registries.json.gz"), Registry),
}
ARGUMENTS = GeneratedTable(Path(__file__).with_name("compressed_tensors.json.gz"), Arguments)
PRESETS = GeneratedTable(Path(__file__).with_name("presets.json.gz"), dict[str, Json])
"""The weight and activation arguments of compressed-tensors' named schemes."""


@cache
def registries_of(engine: str) -> dict[Version, str]:
    """The name of each release's row, oldest first."""
    numbers = ((map(int, name.split(".")), name) for name in REGISTRIES[engine])
    return {(major, minor, patch): name for (major, minor, patch), name in numbers}


def registries_around(release: Release) -> list[Registry]:
    """The release's own or, if it was not read, those of the releases on either side."""
    names = registries_of(release.engine)
    before = max((version for version in names if version <= release.version), default=min(names))
    after = min((version for version in names if version >= release.version), default=before)
    return [REGISTRIES[release.engine][names[each]] for each in dict.fromkeys((before, after))]


def registry_of(release: Release) -> Registry:
    """The nearest release of the same minor version that was read, or else the one before."""
    names = registries_of(release.engine)
    same = [version for version in names if version[:2] == release.version[:2]]
    earlier = [version for version in same or names if version <= release.version]
    return REGISTRIES[release.engine][names[max(earlier) if earlier else min(same or names)]]
