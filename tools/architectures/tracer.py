"""What attributes and calls mean in the constructors of transformers' configs and modules."""

import copy
import dataclasses
import functools
import inspect
import math
import numbers
import types
import typing
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import ACT2CLS, ACT2FN
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from tools.architectures.interpreter import Interpreter, find_source
from tools.architectures.values import (
    UNKNOWN,
    UNSET,
    Choice,
    Config,
    Formula,
    Instance,
    Tensor,
    choose,
    each_branch,
    formula,
    is_concrete,
    is_data,
    text_of,
)

_PURE = (len, int, float, bool, str, min, max, sum, any, all, abs, round, sorted, range, enumerate)
_PURE += (zip, list, tuple, set, dict, math.ceil, math.floor, math.sqrt, math.log2, math.prod)
_PURE_METHODS = {"get", "count", "index", "split", "lower", "upper", "keys", "values", "items"}
_PURE_METHODS |= {"startswith", "endswith", "copy", "replace", "strip"}
_FILLED = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand)
_SAME_SHAPE = (torch.log, torch.exp, torch.expm1, torch.clamp, torch.zeros_like, torch.ones_like)
_SAME_SHAPE += (torch.empty_like,)
_SAME_SHAPE_METHODS = {"uniform_", "normal_", "float", "to", "log", "clamp", "contiguous", "fill_"}
_CONTAINERS = (nn.ModuleList, nn.ParameterList, nn.ModuleDict, nn.ParameterDict)
_REPEATERS = {
    getattr(nn.modules.utils, name): n for n, name in enumerate(["_single", "_pair", "_triple"], 1)
}
_STATEFUL_ACTIVATIONS = ("xielu",)


@dataclass(frozen=True)
class Method:
    owner: Any
    name: str
    after: type | None = None
    """For `super()`: the class past which the search starts."""


@dataclass(frozen=True)
class Super:
    owner: Instance
    after: type


@dataclass(frozen=True)
class Partial:
    function: Any
    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class LayerConfigs:
    config: Config


def sub_config_class(cls, key):
    spec = (cls.sub_configs_defaults or {}).get(key)
    if spec and not issubclass(spec.config_class, transformers.PreTrainedConfig):
        return transformers.CONFIG_MAPPING[spec.model_type]
    return spec and spec.config_class


@functools.cache
def required_fields(cls):
    """The fields that the class's own validation keeps from being null."""
    hints = {field.name: field.type for field in dataclasses.fields(cls)}
    return {name for name, hint in hints.items() if hint in (int, float, bool, str)}


class Tracer(Interpreter):
    def __init__(self, sub_configs=None):
        super().__init__()
        self.sub_configs = sub_configs or {}
        """By formula: each with its class, and with what the whole config sets in it."""

    def attribute(self, owner, name):
        match owner:
            case Super(instance, after):
                return Method(instance, name, after)
            case Instance(cls):
                name = getattr(cls, "attribute_map", {}).get(name, name)
                if name in owner.attributes:
                    return owner.attributes[name]
                return self._class_attribute(owner, name, UNKNOWN)
            case Config():
                return self._setting(owner, name)
            case Tensor(shape) if name == "shape":
                return UNKNOWN if shape is None else list(shape)
            case Tensor() | Formula() | list() | dict() | str():
                return Method(owner, name)
        if inspect.isclass(owner) and name in (
            "from_config",
            "_from_config",
            "__init__",
            "__post_init__",
        ):
            return Method(owner, name)
        is_plain = is_concrete(owner) and owner is not torch.classes
        return getattr(owner, name, UNKNOWN) if is_plain else UNKNOWN

    def _class_attribute(self, owner, name, otherwise):
        found = inspect.getattr_static(owner.cls, name, otherwise)
        if isinstance(found, property):
            return self._call_method(Method(owner, name), [], {}, "property")
        if isinstance(found, types.FunctionType | staticmethod | classmethod):
            return Method(owner, name)
        return found

    def _setting(self, config, name):
        name = config.cls.attribute_map.get(name, name)
        text = f"{config.text}.{name}"
        if name in config.overrides:
            return config.overrides[name]
        if name == "_attn_implementation":
            return "sdpa"
        if name == "per_layer_config":
            return LayerConfigs(config)
        if text in self.sub_configs:
            return _copied(self.sub_configs[text])
        if cls := sub_config_class(config.cls, name):
            return Config(text, cls)
        if inspect.isroutine(inspect.getattr_static(config.cls, name, None)):
            return Method(config, name)
        if name in required_fields(config.cls):
            self.never_none.add(text)
        return Formula(text)

    def set_attribute(self, owner, name, value):
        if isinstance(owner, Config):
            self.store(owner.overrides, name, value, 0, self._setting(owner, name))
        elif isinstance(owner, Instance):
            name = getattr(owner.cls, "attribute_map", {}).get(name, name)
            if isinstance(inspect.getattr_static(owner.cls, name, None), property):
                self._call_method(Method(owner, name), [value], {}, f"{name}.setter")
            else:
                self.store(owner.attributes, name, value, owner.depth)

    def special_item(self, container, key):
        if container is ACT2FN:
            found = False
            for name in _STATEFUL_ACTIVATIONS:
                test = self.truth(
                    formula("{} == {}", key, name) if not is_concrete(key) else key == name
                )
                found = choose(test, self.call(ACT2CLS[name], [], {}), found)
            return found
        if isinstance(container, LayerConfigs):
            config = container.config
            self.never_none.add(text := f"{config.text}.of_layer({text_of(key)})")
            return Config(text, config.cls, dict(config.overrides))
        return container.get(key, UNKNOWN) if hasattr(container, "contains") else None

    def call(self, function, arguments, keywords):
        if isinstance(function, Choice):
            return self.either(
                Formula(function.test),
                lambda: self.call(function.yes, arguments, keywords),
                lambda: self.call(function.no, arguments, keywords),
            )
        if isinstance(function, Method):
            return self._call_method(function, arguments, keywords)
        if isinstance(function, Partial):
            arguments, keywords = [*function.arguments, *arguments], function.keywords | keywords
            return self.call(function.function, arguments, keywords)
        if not callable(function):
            return UNKNOWN
        if hasattr(getattr(function, "__self__", None), "contains"):
            return function(*arguments)
        for meaning in (self._builtin, self._torch):
            try:
                if (result := meaning(function, arguments, keywords)) is not NotImplemented:
                    return result
            except (TypeError, ValueError, IndexError):  # called in a way that is not followed
                return UNKNOWN
        if inspect.isclass(function) and issubclass(function, nn.Module):
            module = Instance(function, len(self.clauses))
            self._call_method(Method(module, "__init__"), arguments, keywords)
            return module
        if inspect.isfunction(function) and _is_followed(function.__module__):
            source = find_source(function.__module__, function.__name__)
            return self.run_function(source, function.__module__, None, arguments, keywords)
        return UNKNOWN

    def _builtin(self, function, arguments, keywords):
        if function is super:
            return Super(next(iter(self.frame.variables.values())), self.frame.owner)
        if function is functools.partial:
            return Partial(arguments[0], arguments[1:], keywords)
        if function in (copy.copy, copy.deepcopy, typing.cast):
            return each_branch(arguments[-1], _copied)
        if function in (getattr, hasattr):
            return each_branch(
                arguments[0], lambda each: self._look_up(function, each, *arguments[1:])
            )
        if function is setattr and isinstance(arguments[1], str):
            return self.set_attribute(*arguments)
        if function is isinstance:
            return each_branch(arguments[0], lambda value: _is_instance(value, arguments[1]))
        if function not in _PURE:
            return NotImplemented
        is_sequence = arguments and all(isinstance(each, list | tuple) for each in arguments)
        if is_concrete(arguments) or (
            is_sequence and function in (len, list, tuple, enumerate, zip)
        ):
            result = function(*arguments, **keywords)
            return [*map(list, result)] if function in (enumerate, zip) else result
        blanks = ", ".join(["{}"] * len(arguments))
        return UNKNOWN if keywords else formula(f"{function.__name__}({blanks})", *arguments)

    def _look_up(self, function, owner, name, default=UNKNOWN):
        if not isinstance(name, str):
            return UNKNOWN
        found = self.attribute(owner, name)
        if isinstance(owner, Config) and isinstance(found, Formula) and name not in owner.overrides:
            if not hasattr(owner.cls, owner.cls.attribute_map.get(name, name)):
                found = Formula(f"getattr({owner.text}, {name!r}, absent)")
                return (
                    formula("{} is not absent", found)
                    if function is hasattr
                    else given(found, default)
                )
        elif isinstance(owner, Instance):
            found = UNSET if found is UNKNOWN and name not in owner.attributes else found
        if function is hasattr:
            return each_branch(
                found, lambda v: formula("{} is not absent", v) if _may_be_absent(v) else True
            )
        return each_branch(found, lambda value: given(value, default))

    def _torch(self, function, arguments, keywords):
        first = arguments[0] if arguments else keywords.get("size", keywords.get("data"))
        if function in _CONTAINERS:
            return first if arguments else {} if "Dict" in function.__name__ else []
        if function is nn.Sequential:
            return list(arguments)
        if function in _REPEATERS:
            count = _REPEATERS[function]
            return (
                first
                if isinstance(first, list | tuple)
                else [formula(f"side({{}}, {n})", first) for n in range(count)]
            )
        if function in (nn.Parameter, nn.Buffer):
            is_saved = keywords.get("persistent", True)
            return each_branch(first, lambda tensor: _saved(tensor, is_saved))
        if function in _FILLED or function is torch.full:
            is_listed = isinstance(first, list | tuple)
            return Tensor(tuple(first if is_listed else arguments))
        if function is torch.arange:
            return Tensor(
                (formula(f"len(range({', '.join(['{}'] * len(arguments))}))", *arguments),)
            )
        if function is torch.tensor:
            return Tensor((len(first),) if isinstance(first, list) else ())
        if function is torch.eye:
            return Tensor((first, arguments[-1]))
        return first if function in _SAME_SHAPE else NotImplemented

    def _call_method(self, method, arguments, keywords, decorator=None):
        owner, name = method.owner, method.name
        if isinstance(owner, Tensor):
            return _tensor_method(owner, name, arguments)
        if inspect.isclass(owner) and name.endswith("init__"):  # a parent, called by its name
            instance, *rest = arguments
            child = instance.cls.__mro__[instance.cls.__mro__.index(owner) - 1]
            return self._call_method(Method(instance, name, child), rest, keywords)
        if inspect.isclass(owner):
            return self._from_config(owner, (arguments or [keywords["config"]])[0])
        if not isinstance(owner, Instance | Config):
            return _data_method(owner, name, arguments)
        if name in ("register_buffer", "register_parameter", "add_module"):
            key, value = [*arguments, keywords.get("tensor")][:2]
            if name == "register_buffer":
                is_saved = keywords.get("persistent", [*arguments[2:], True][0])
                value = each_branch(value, lambda tensor: _saved(tensor, is_saved))
            return self.set_attribute(owner, key, value) if isinstance(key, str) else None
        if name in ("to", "float", "eval", "requires_grad_"):
            return owner
        if name == "get_text_config":
            is_nested = sub_config_class(owner.cls, "text_config")
            return self.attribute(owner, "text_config") if is_nested else owner
        classes = owner.cls.__mro__
        classes = classes[classes.index(method.after) + 1 :] if method.after else classes
        for cls in classes:
            if cls is transformers.PreTrainedModel and name == "__init__":
                return self.set_attribute(owner, "config", (arguments or [keywords["config"]])[0])
            if cls is transformers.PreTrainedConfig and name == "__post_init__":
                return keywords.get("**", self.keywords).settle(owner)
            is_layer = cls.__module__.startswith("torch.nn.") and name == "__init__"
            if (
                name in vars(cls)
                and (is_layer or _is_followed(cls.__module__))
                and cls is not nn.Module
            ) and (source := find_source(cls.__module__, cls.__name__, name, decorator=decorator)):
                is_static = isinstance(vars(cls)[name], staticmethod)
                bound = arguments if is_static else [owner, *arguments]
                return self.run_function(source, cls.__module__, cls, bound, keywords)
        return UNKNOWN

    def _from_config(self, cls, config):
        if not isinstance(config, Config):
            return UNKNOWN
        if issubclass(cls, _BaseAutoModelClass):
            cls = cls._model_mapping.get(config.cls, None)
        return self.call(cls[0] if isinstance(cls, tuple) else cls, [config], {})


def _is_followed(module_name):
    return module_name.startswith(
        ("transformers.models.", "transformers.")
    ) and not module_name.startswith(
        (
            "transformers.utils",
            "transformers.modeling_utils",
            "transformers.integrations",
            "transformers.modeling_rope_utils",
            "transformers.initialization",
        )
    )


def _copied(value):
    is_config = isinstance(value, Config)
    return Config(value.text, value.cls, dict(value.overrides)) if is_config else value


def _may_be_absent(value):
    return isinstance(value, Formula) and UNSET.text in value.text


def given(value, default):
    if value == UNSET:
        return default
    if (
        _may_be_absent(value)
        and value.text.endswith(", absent)")
        and value.text.count("absent") == 1
    ):
        return Formula(value.text.removesuffix("absent)") + f"{text_of(default)})")
    return Formula(f"given({value.text}, {text_of(default)})") if _may_be_absent(value) else value


def _is_instance(value, kinds):
    kinds = typing.get_args(kinds) or (kinds if isinstance(kinds, list | tuple) else [kinds])
    if not all(map(inspect.isclass, kinds)):
        return UNKNOWN
    if isinstance(value, Instance | Config):
        return issubclass(value.cls, tuple(kinds))
    if isinstance(value, Formula) and numbers.Integral in kinds:
        return True  # torch's norms ask this of the one size that models give them
    if isinstance(value, Formula):
        names = [t.__name__ for t in (int, float, str, list, dict) if issubclass(t, tuple(kinds))]
        names += ["list"] if tuple in kinds else []
        return formula(f"isinstance({{}}, ({''.join(f'{name}, ' for name in names)}))", value)
    return isinstance(value, tuple(kinds)) or (isinstance(value, list) and tuple in kinds)


def _saved(tensor, is_saved):
    return tensor and Tensor(getattr(tensor, "shape", None), is_saved is not False)


def _tensor_method(tensor, name, arguments):
    if name == "unsqueeze" and tensor.shape is not None and arguments == [0]:
        return Tensor((1, *tensor.shape))
    return Tensor(tensor.shape if name in _SAME_SHAPE_METHODS else None)


def _data_method(owner, name, arguments):
    if name not in _PURE_METHODS:
        return UNKNOWN
    if (
        not isinstance(owner, Formula)
        and is_concrete(arguments)
        and (isinstance(owner, dict) or is_concrete(owner))
    ):
        result = getattr(owner, name)(*arguments)
        return list(result) if name in ("keys", "values", "items") else result
    if not is_data(owner):
        return UNKNOWN
    return formula(f"{{}}.{name}({', '.join(['{}'] * len(arguments))})", owner, *arguments)
