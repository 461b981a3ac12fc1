"""A config as transformers' class would hold it, worked out from that class's formulas."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from typing import Any

from repack import limits, wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError
from repack.model.catalog import CONFIG_FORMULAS, ConfigFormulas, Refusal, Scope

TEXT_CONFIG = "text_config"
_ABSENT = object()
_LONGEST_MESSAGE = 300
_SETTING = re.compile(r"\bc((?:\.\w+_config)*)(?:\.of_layer\([^()]*\))?(?:\.|, ')(?!of_layer)(\w+)")
_FAILURES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class UntracedError(Exception):
    """The config takes a path through transformers' code that has no formula."""


class Settings:
    """Each setting is an attribute, and a sub-config is a `Settings` of its own."""

    def __init__(
        self,
        raw: Json,
        formulas: ConfigFormulas,
        path: str = "",
        find: Callable[[str], ConfigFormulas | None] = CONFIG_FORMULAS.get,
    ) -> None:
        self.raw, self.formulas, self._find = raw, formulas, find
        self.path = path
        """Where it lies in config.json, such as `text_config.`."""
        self._guarded = _Guarded(raw)
        self._parent: Settings | None = None
        self._layers: dict[int, Settings] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (alias := self.formulas.aliases.get(name, name)) != name:
            return getattr(self, alias)
        if self._parent:
            return getattr(self._parent, name)
        if name in self.formulas.sub_configs:
            value = self._sub_config(name)
        elif formula := self.formulas.settings.get(name):
            value = _compile(formula)(self, self._guarded)
        else:
            value = self._guarded.get(name, _ABSENT)
        if value is _ABSENT:
            raise AttributeError(name)
        setattr(self, name, value)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """The setting at a dotted path, or `default` if it has no usable value."""
        try:
            value = _compile(f"c.{key}")(self, None)
        except (*_FAILURES, NameError):
            return default
        return default if value is None else value

    @property
    def text(self) -> "Settings":
        """Those of the text model."""
        is_wrapper = TEXT_CONFIG in self.formulas.sub_configs
        return (self.get(TEXT_CONFIG) if is_wrapper else None) or self

    def text_key(self, key: str) -> str:
        """The canonical path of one of the text model's settings."""
        return self.canonical_key(key if self.text is self else f"{TEXT_CONFIG}.{key}")

    def is_stated(self, key: str) -> bool:
        return self._stated(self.stored_key(key)) not in (_ABSENT, None)

    def reading(self, raw: Json) -> "Settings":
        """Another config of the same class."""
        return Settings(raw, self.formulas, self.path, self._find)

    def replacing(self, values: Mapping[str, Any]) -> "Settings":
        """These settings with other values at some dotted paths, and nothing derived anew."""
        changed = self.reading(self.raw)
        changed._parent = self
        for key, value in values.items():
            name, _, rest = key.partition(".")
            name = self.formulas.aliases.get(name, name)
            setattr(
                changed, name, getattr(changed, name).replacing({rest: value}) if rest else value
            )
        return changed

    def of_layer(self, layer: int | str) -> "Settings":
        """The settings of one layer, or of a type of layer, where `per_layer_config` has some."""
        if not (overrides := getattr(self, "per_layer_config", None)):
            return self
        index = self.layer_types.index(layer) if isinstance(layer, str) else layer
        if index not in self._layers:
            own: Json = next((v for key, v in overrides.items() if int(key) == index), {})
            self._layers[index] = self.replacing(
                {k: v for k, v in own.items() if k.isidentifier() and k in self.formulas.settings}
            )
        return self._layers[index]

    def in_layer(self, layer: int | None) -> "Settings":
        """These settings, with the text model's as they are in one of its layers."""
        if layer is None or (own := self.text.of_layer(layer)) is self.text:
            return self
        return own if self.text is self else self.replacing({TEXT_CONFIG: own})

    def canonical_key(self, key: str) -> str:
        """The one dotted path that formulas use, for a setting that may have several."""
        name, _, rest = key.partition(".")
        inner = self.get(name) if rest else None
        return (
            f"{name}.{inner.canonical_key(rest)}" if inner else self.formulas.aliases.get(key, key)
        )

    def spellings(self, key: str) -> list[str]:
        """The dotted paths that the class takes for one setting, the canonical one last."""
        name, _, rest = key.partition(".")
        if rest:
            inner: Settings | None = self.get(name)
            return inner.spellings(rest) if inner else [self.path + key]
        aliases = self.formulas.aliases
        name = aliases.get(name, name)
        return [self.path + each for each in (*(a for a in aliases if aliases[a] == name), name)]

    def stored_key(self, key: str) -> str:
        """The dotted path under which config.json has this setting, or would have it."""
        spellings = self.spellings(key)
        return next(
            (path for path in spellings if self._stated(path) is not _ABSENT), spellings[-1]
        )

    def _stated(self, path: str) -> Any:
        *steps, last = path.removeprefix(self.path).split(".")
        holder = reduce(lambda outer, step: outer.get(step) or {}, steps, self.raw)
        return holder.get(last, _ABSENT)

    def evaluate(self, formula: str, indices: tuple[int, ...] = ()) -> Any:
        """Raises CheckpointError if the config's values make no sense in it."""
        try:
            return _compile(formula)(self, self._guarded, *indices)
        except (NameError, AttributeError, KeyError):
            raise UntracedError(formula) from None
        except _FAILURES as error:
            raise CheckpointError(
                f"{CONFIG}: {self.describe(formula)} cannot be used: {error}"
            ) from None

    def count(self, formula: str, indices: tuple[int, ...] = (), most: int = limits.WIDTH) -> int:
        value = self.evaluate(formula, indices)
        if type(value) is int and value > most:
            raise CheckpointError(
                f"{CONFIG}: {self.describe(formula)} is over the limit of {most:,}"
            )
        if type(value) is not int or value < 0:
            raise CheckpointError(
                f"{CONFIG}: {self.describe(formula)} must be a whole number, and not negative"
            )
        return value

    def rounds(self, scope: Scope, indices: tuple[int, ...] = ()) -> Iterable[tuple[int, ...]]:
        """The values of the loop variables for which all of a scope's conditions hold."""
        for position, (variable, formula) in enumerate(scope):
            if variable:
                rest, count = scope[position + 1 :], self.count(formula, indices, limits.LAYERS)
                return [each for n in range(count) for each in self.rounds(rest, (*indices, n))]
            if not self.evaluate(formula, indices):
                return []
        return [indices]

    def refusals(self) -> Iterator[str]:
        """What the config class, or that of a sub-config, raises."""
        yield from self.raised(self.formulas.refusals)
        for name in self.formulas.sub_configs:
            if inner := self.get(name):
                yield from inner.refusals()

    def raised(self, refusals: Iterable[Refusal]) -> Iterator[str]:
        """The message of each `raise` that is reached. One that has no formula counts as not."""
        for refusal in refusals:
            with suppress(UntracedError, CheckpointError):
                for indices in [*self.rounds(refusal.scope)][:1]:
                    yield str(self.evaluate(refusal.message, indices))[:_LONGEST_MESSAGE]

    def describe(self, formula: str) -> str:
        values = (f"{self.path}{key} ({self.get(key)!r:.40})" for key in keys_of(formula))
        return wording.listing(values) or "a value"

    def _sub_config(self, name: str) -> "Settings | None":
        sub_config, raw = self.formulas.sub_configs[name], self.raw.get(name)
        path = f"{self.path}{name}."
        if raw is None and sub_config.is_flat:
            raw, path = self.raw, self.path
        elif raw is None and sub_config.is_optional:
            return None
        elif raw is None:
            raw = sub_config.defaults
        if not isinstance(raw, dict):
            raise TypeError(f"{name} must be a JSON object")
        model_type = sub_config.model_type
        if sub_config.is_free and path != self.path:
            model_type = str(raw.get("model_type", model_type))
        formulas = self._find(sub_config.renamed_types.get(model_type, model_type))
        if formulas is None:
            raise NameError(model_type)
        return Settings(raw, formulas, path, self._find)


def with_settings(settings: Settings, values: Mapping[str, Any]) -> Json:
    """The config with new values at dotted paths, also where a wrapper repeats them on top."""
    config = dict(settings.raw)
    for key, value in values.items():
        *path, last = settings.stored_key(key).split(".")
        holder = config
        for position, step in enumerate(path, 1):
            holder[step] = dict(holder.get(step) or settings.get(".".join(path[:position])).raw)
            holder = holder[step]
        if path == [TEXT_CONFIG] and last in config and config[last] == holder.get(last):
            config[last] = value
        owner = settings.get(key.rpartition(".")[0]) if "." in key else settings
        aliases = owner.formulas.aliases
        twins = (name for name in holder if aliases.get(name, name) == aliases.get(last, last))
        holder |= dict.fromkeys([last, *twins], value)
    return config


@cache
def keys_of(formula: str) -> tuple[str, ...]:
    """The dotted paths of the settings in a formula."""
    return tuple(dict.fromkeys(f"{path}.{name}"[1:] for path, name in _SETTING.findall(formula)))


@cache
def _compile(formula: str) -> Callable[..., Any]:
    """Formulas come from repack's own table. Only the values that they read are untrusted."""
    function: Callable[..., Any] = eval(f"lambda c, raw, i=0, j=0, k=0: {formula}", _FUNCTIONS)
    return function


class _Guarded(dict[str, Any]):
    """JSON whose texts and lists cannot be multiplied out of all proportion."""

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return _GUARDS.get(type(value), lambda same: same)(value)


def _repeat(items: Any, times: Any) -> Any:
    _bounded_range(len(items) * times.__index__())
    return items[:] * times


def _bounded_range(*bounds: int) -> range:
    if len(numbers := range(*bounds)) > limits.LAYERS * 8:
        raise ValueError(f"it is over the limit of {limits.LAYERS:,} layers")
    return numbers


def _updated(container: Any, changes: Iterable[Any]) -> Any:
    result = container.copy()
    for key, value in changes:
        result[key] = value
    return result


def _renamed(names: Any, new_names: Mapping[str, str]) -> Any:
    return [new_names.get(name, name) for name in names] if isinstance(names, list) else names


_GUARDS: dict[type, Any] = {
    dict: _Guarded,
    **{
        kind: type(kind.__name__, (kind,), {"__mul__": _repeat, "__rmul__": _repeat})
        for kind in (str, list)
    },
}
_FUNCTIONS: dict[str, Any] = {
    "absent": _ABSENT,
    "given": lambda value, default: default if value is _ABSENT else value,
    "power": lambda base, exponent: base ** min(exponent, 64),
    "side": lambda size, axis: size[axis] if isinstance(size, list) else size,
    "range": _bounded_range,
    "renamed": _renamed,
    "updated": _updated,
    **{name: getattr(math, name) for name in ("ceil", "floor", "sqrt", "log2", "prod")},
}
