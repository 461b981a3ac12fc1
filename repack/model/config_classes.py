"""The config class of every model type: those of transformers, and those that vLLM adds."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from repack.checkpoint.json_file import Json
from repack.model.accepted import Accepted
from repack.model.tables import GeneratedTable


class SubConfigType(msgspec.Struct, frozen=True):
    """A config inside another, such as `text_config`."""

    model_type: str
    is_fixed: bool
    """It is read as this type, whichever it states."""


class ConfigClass(msgspec.Struct, frozen=True):
    defaults: Json
    """As the class declares them. None may stand for a value that it derives from others."""

    accepted: dict[str, Accepted] = {}
    aliases: dict[str, str] = {}
    """Other names for a setting, each with the name that the class keeps it under."""

    parts: dict[str, SubConfigType] = {}
    layer_types: tuple[str, ...] = ()
    """Names that this class takes in `layer_types`, beside the common ones."""

    rope_types: dict[str, str] | None = None
    """RoPE types that it reads as another, or as "" if it refuses them. None if it has no RoPE."""

    rope_ignores_head_dim: bool = False
    """It checks RoPE's factors against `hidden_size` over the heads, whatever `head_dim` says."""

    models: tuple[str, ...] = ()
    """The model classes that transformers has for it."""

    suits_vllm_backend: bool = False
    """vLLM would try transformers' own model class, if it has none for the architecture."""

    in_transformers: bool = True


class KnownNames(msgspec.Struct, frozen=True):
    """The names that transformers knows, for any model type."""

    activations: frozenset[str]
    dtypes: frozenset[str]
    layer_types: frozenset[str]
    mlp_layer_types: frozenset[str]
    rope_keys: dict[str, tuple[str, ...]]
    """For each RoPE type, the keys that have no default."""

    tokenizers: frozenset[str]


class Section(NamedTuple):
    """The whole config or one of its parts, with the class that reads it, if there is one."""

    path: tuple[str, ...]
    stated: Json
    model_type: str
    config_class: ConfigClass | None

    @property
    def settings(self) -> Json:
        """With the defaults filled in, and each setting under all of its names."""
        if self.config_class is None:
            return self.stated
        aliases = self.config_class.aliases
        renamed = {aliases[key]: self.stated[key] for key in aliases if key in self.stated}
        settings = self.config_class.defaults | self.stated | renamed
        return settings | {key: settings[kept] for key, kept in aliases.items() if kept in settings}


CONFIG_CLASSES = GeneratedTable(Path(__file__).with_name("config_classes.json.gz"), ConfigClass)
KNOWN_NAMES = GeneratedTable(Path(__file__).with_name("known_names.json.gz"), KnownNames)
"""By the major version of transformers."""


def sections(config: Json) -> Iterator[Section]:
    """The config, and then each part that it states."""
    return _sections((), config, str(config.get("model_type")))


def text_settings(config: Json) -> Json:
    """The text model's settings, as its config class would fill them in."""
    return text_section(config).settings


def text_section(config: Json) -> Section:
    whole, *parts = sections(config)
    return next((part for part in parts if part.path == ("text_config",)), whole)


def _sections(path: tuple[str, ...], stated: Json, model_type: str) -> Iterator[Section]:
    config_class = CONFIG_CLASSES.get(model_type)
    yield Section(path, stated, model_type, config_class)
    parts = config_class.parts if config_class else {}
    for key in dict.fromkeys([*parts, "text_config"]):
        if isinstance(inner := stated.get(key), dict):
            part = parts.get(key, SubConfigType("", is_fixed=False))
            named = part.model_type if part.is_fixed else inner.get("model_type", part.model_type)
            yield from _sections((*path, key), inner, str(named))
