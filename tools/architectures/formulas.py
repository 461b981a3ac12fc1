"""A config class's settings and a model class's tensors, as formulas."""

import dataclasses
import inspect
import json
import re
from functools import cache
from typing import NamedTuple

import transformers
from transformers.configuration_utils import _LEGACY_LAYER_TYPE_REMAP

from repack.model.catalog import ConfigFormulas, Refusal, SubConfig
from tools.architectures.tracer import Method, Tracer, given, sub_config_class
from tools.architectures.values import (
    UNKNOWN,
    UNSET,
    Choice,
    Clause,
    Config,
    Formula,
    Instance,
    Repeat,
    Tensor,
    formula,
    text_of,
    tidy,
)

_BASE_FIELDS = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}


class Traced(NamedTuple):
    """A tensor of the model as it is in memory."""

    name: str
    """With `{i}` and so on for the loop variables."""

    scope: list[list[str]]
    shape: list[str]
    owner: type


class Keywords:
    """The `kwargs` of `__post_init__`: the keys of the JSON that are not fields."""

    def __init__(self, tracer):
        self._tracer, self._written, self._popped = tracer, {}, set()

    def _value(self, key):
        return self._written.get(key, Formula(f"raw.get({key!r}, absent)"))

    def contains(self, key):
        return formula("{} is not absent", self._value(key)) if isinstance(key, str) else UNKNOWN

    def get(self, key, default=None):
        return (
            given(Formula(text_of(self._value(key))), default) if isinstance(key, str) else UNKNOWN
        )

    def pop(self, key, default=UNKNOWN):
        self._popped.add(key)
        return self.get(key, default)

    def put(self, key, value):
        if isinstance(key, str):
            self._tracer.store(self._written, key, value, 0, self._value(key))

    def setdefault(self, key, value):
        self.put(key, self.get(key, value))

    def settle(self, config):
        """What the base class does: every key that is left becomes an attribute."""
        aliases, attributes = config.cls.attribute_map, config.attributes
        fields = {field.name for field in dataclasses.fields(config.cls)}
        for key in dict.fromkeys([*attributes, *self._written, *aliases]):
            name = aliases.get(key, key)
            if key not in fields and (key not in self._popped or key in self._written):
                attributes[name] = self.get(key, attributes.get(name, UNSET))
        for key in config.cls.sub_configs_defaults or ():
            attributes[key] = Config(f"c.{key}", sub_config_class(config.cls, key))
        if "layer_types" in attributes or "layer_types" in aliases:
            name = aliases.get("layer_types", "layer_types")
            old = attributes.get(name, UNSET)
            attributes[name] = formula("renamed({}, {})", old, _LEGACY_LAYER_TYPE_REMAP)


def _construct_config(cls, tracer):
    """The attributes that the class's `__post_init__` leaves."""
    tracer.keywords = keywords = Keywords(tracer)
    config = Instance(cls, 0)
    for field in dataclasses.fields(cls):
        default = field.default_factory() if callable(field.default_factory) else field.default
        default = UNSET if default is dataclasses.MISSING else default
        if field.name not in _BASE_FIELDS:
            name = cls.attribute_map.get(field.name, field.name)
            value = Formula(f"raw.get({field.name!r}, {text_of(default)})")
            config.attributes[name] = value
    tracer.call(Method(config, "__post_init__"), [], {"**": keywords})
    return config.attributes


@cache
def trace_config(model_type):
    if model_type not in transformers.CONFIG_MAPPING or model_type == "timm_wrapper":
        return None
    cls, tracer = transformers.CONFIG_MAPPING[model_type], Tracer()
    sub_configs = list(cls.sub_configs_defaults or ())
    settings = {k: v for k, v in _construct_config(cls, tracer).items() if k not in sub_configs}

    finished = Config("c", cls)
    for name, member in inspect.getmembers_static(cls):
        is_own = not (hasattr(transformers.PreTrainedConfig, name) or name.startswith("__"))
        if isinstance(member, property) and is_own:
            settings[name] = tracer._call_method(Method(finished, name), [], {}, "property")
        elif (
            is_own and isinstance(member, int | str | float | list | tuple) and name not in settings
        ):
            settings[name] = Formula(f"raw.get({name!r}, {text_of(member)})")
        elif name.startswith("validate_") and inspect.isfunction(member):
            tracer.call(Method(finished, name), [], {})
    return ConfigFormulas(
        model_type,
        {name: tidy(text_of(value)) for name, value in settings.items()},
        dict(cls.attribute_map),
        {key: _sub_config(cls, key) for key in sub_configs},
        refusals(tracer),
    )


def _sub_config(cls, key):
    spec = cls.sub_configs_defaults[key]
    is_free = not issubclass(spec.config_class, transformers.PreTrainedConfig)
    source = inspect.getsource(cls.__post_init__)
    renamed = re.findall(
        r'"model_type"[^=\n]* == "(\w+)":\s.*\s?.*\["model_type"\] = "(\w+)"', source
    )
    return SubConfig(
        spec.model_type,
        is_free,
        spec.optional,
        key == "text_config" and _reads_top_level(cls),
        json.loads(json.dumps(spec.init_kwargs, default=lambda config: config.to_dict())),
        dict(renamed) if is_free else {},
    )


def _reads_top_level(cls):
    try:
        return cls(vocab_size=777).text_config.vocab_size == 777
    except Exception:
        return False


def trace_model(cls, sub_types):
    """The tensors that the class saves, and the conditions under which it raises."""
    attributes = _construct_config(cls.config_class, Tracer())
    sub_configs = {key: each for key, each in attributes.items() if isinstance(each, Config)}
    for key, name in sub_types.items():
        sub_configs[key] = Config(f"c.{key}", transformers.CONFIG_MAPPING[name])
    tracer = Tracer({each.text: each for each in sub_configs.values()})
    tracer.never_none.add("c")
    model = tracer.call(cls, [Config("c", cls.config_class)], {})
    return list(_tensors(model, "", [], cls, ())), refusals(tracer)


def refusals(tracer):
    found = []
    for clauses, message in tracer.refusals:
        scope, text = _scope(clauses), tidy(text_of(message))
        # RoPE settings are converted by code that is not traced, and have rules of their own.
        if clauses and not re.search(rf"\b{UNKNOWN.text}\b|rope_(param|scal)", str(scope)):
            found.append(Refusal(scope, text))
    return [each for n, each in enumerate(found) if each not in found[:n]]


def _scope(clauses):
    def written(clause):
        if clause.variable:
            return [clause.variable, tidy(clause.text)]
        return ["", tidy(clause.text if clause.holds else f"not {clause.text}")]

    return tuple(dict.fromkeys(tuple(written(clause)) for clause in clauses))


def _tensors(value, name, clauses, owner, ancestors):
    def inside(child, step, *more, owner=owner, ancestors=ancestors):
        path = f"{name}.{step}".strip(".")
        return _tensors(child, path, [*clauses, *more], owner, ancestors)

    match value:
        case Choice(test, yes, no):
            for branch, holds in ((yes, True), (no, False)):
                if Clause(test, not holds) not in clauses:
                    yield from inside(branch, "", Clause(test, holds))
        case Repeat(variable, count, item):
            yield from inside(item, f"{{{variable}}}", Clause(count, variable=variable))
        case Instance(cls, attributes=attributes) if value not in ancestors:
            for key, child in attributes.items():
                yield from inside(child, key, owner=cls, ancestors=(*ancestors, value))
        case list() | dict():
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from inside(child, key)
        case Tensor(shape, is_saved=True):
            sides = [UNKNOWN] if shape is None else shape
            yield Traced(name, _scope(clauses), [tidy(text_of(side)) for side in sides], owner)
