"""config.json, as the config class of its model type judges it."""

from collections.abc import Collection, Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.readers.shapes import SHAPES, Misfit, Place, Shape, misfits, out_of_range
from repack.engines.readers.tables import registry_of
from repack.engines.releases import Release
from repack.model.accepted import Accepted, must_be, respellings
from repack.model.config_classes import CONFIG_CLASSES, KNOWN_NAMES, Section, sections
from repack.model.needs import EditJson
from repack.validate.shapes import misfit_problems

_DTYPE_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_INDEXER_TYPES = ("full", "shared")
_SIZE = Shape(Accepted(("null", "a whole number")))
_COMMON = {
    "architectures": Accepted(("null", "a list"), items=("text",)),
    "auto_map": Accepted(("an object",)),
    "scoring_func": Accepted((), words=("sigmoid", "softmax", "sqrtsoftplus")),
    "quantization_config": Accepted(("null", "an object")),
}
"""Settings that the readers use without checking their type first."""


def setting_problems(config: Json, release: Release) -> Iterator[Problem]:
    is_strict = registry_of(release).transformers >= 5
    has_own_class = str(config.get("model_type")) in registry_of(release).model_types
    for section in sections(config):
        if section.path in ((), ("text_config",)):
            yield from misfit_problems(CONFIG, _common(section), _edit, is_recorded=is_strict)
        yield from _types(section, is_strict=is_strict)
        yield from _dtype(section)
        if section.config_class:
            yield from _parts(section)
            yield from _activations(section, may_be_own=has_own_class)
            yield from _layer_types(section, is_strict=is_strict)
            yield from _other_layer_types(section) if is_strict else ()


def _edit(place: Place, value: object) -> tuple[EditJson, ...]:
    return (EditJson(CONFIG, place, value),)


def _common(section: Section) -> Iterator[Misfit]:
    """Settings that are read from any config. A class that declares one has its own say."""
    declared = section.config_class.defaults if section.config_class else section.stated
    stated, accepted = section.stated, section.config_class.accepted if section.config_class else {}
    if "head_dim" not in declared:
        yield from misfits(stated.get("head_dim"), _SIZE, (*section.path, "head_dim"))
    window = accepted.get("sliding_window")
    if stated.get("sliding_window") == 0 and window and not window.takes(None):
        yield Misfit(
            (*section.path, "sliding_window"), "must not be 0, which the engine reads as null"
        )
    code = stated.get("auto_map")
    if isinstance(code, dict) and not isinstance(code.get("AutoConfig", ""), str):
        yield Misfit((*section.path, "auto_map", "AutoConfig"), "must name a class")
    labels = stated.get("id2label")
    if isinstance(labels, dict) and not all(key.removeprefix("-").isdecimal() for key in labels):
        yield Misfit((*section.path, "id2label"), "must have whole numbers as its keys")
    for key, shape in SHAPES[CONFIG].keys.items():
        if key in section.stated:
            judge = out_of_range if key in declared else misfits
            yield from judge(section.stated[key], shape, (*section.path, key))


def _refusal(section: Section, key: str, fault: str, *repairs: object) -> Problem:
    path = (*section.path, key)
    needs = tuple(EditJson(CONFIG, path, value) for value in repairs)
    return Problem(REFUSED, f"{CONFIG}: {'.'.join(path)} {fault}.", needs=needs)


def _types(section: Section, *, is_strict: bool) -> Iterator[Problem]:
    """transformers 4 checks no type. It does with any number, and fails in many ways on text."""
    config_class = section.config_class
    for key, value in section.stated.items():
        accepted = _COMMON.get(key)
        if config_class and not accepted:
            name = key if key in config_class.accepted else config_class.aliases.get(key, key)
            accepted = config_class.accepted.get(name)
        if accepted is None or accepted.takes(value):
            continue
        is_certain = is_strict or key in _COMMON
        if is_certain or isinstance(value, str | list | dict):
            path = (*section.path, key)
            yield Problem(
                REFUSED if is_certain else NOT_KNOWN,
                f"{CONFIG}: {must_be(path, value, accepted)}.",
                needs=tuple(
                    EditJson(CONFIG, path, right) for right in respellings(value, accepted)
                ),
            )


def _dtype(section: Section) -> Iterator[Problem]:
    key = "torch_dtype" if section.stated.get("dtype") is None else "dtype"
    stated, known = section.stated.get(key), KNOWN_NAMES["5"].dtypes
    if stated is not None and not (isinstance(stated, str) and stated in known):
        name = str(stated).lower().removeprefix("torch.")
        meant = known & {_DTYPE_NICKNAMES.get(name, name)}
        fault = f"must name a dtype as torch does, such as bfloat16, not {stated!r:.40}"
        yield _refusal(section, key, fault, *meant)


def _parts(section: Section) -> Iterator[Problem]:
    assert section.config_class
    for key, part in section.config_class.parts.items():
        inner = section.stated.get(key)
        named = inner.get("model_type", part.model_type) if isinstance(inner, dict) else None
        if named and not part.is_fixed and str(named) not in CONFIG_CLASSES:
            fault = f"has the model_type {named!r:.40}, which transformers does not know"
            yield _refusal(section, key, fault)


def _activations(section: Section, *, may_be_own: bool) -> Iterator[Problem]:
    """vLLM's own classes have names of their own, as has one whose default is not a common name."""
    assert section.config_class
    known, defaults = KNOWN_NAMES["5"].activations, section.config_class.defaults
    for key in _ACTIVATION_KEYS:
        stated, usual = section.stated.get(key), defaults.get(key)
        if isinstance(stated, str) and stated not in known and str(usual) in known:
            meant = known & {stated.lower()}
            if meant or not may_be_own:
                fault = f"is {stated!r:.40}, which is not an activation that transformers knows"
                yield _refusal(section, key, fault, *meant)


def _layer_types(section: Section, *, is_strict: bool) -> Iterator[Problem]:
    assert section.config_class
    names, stated = KNOWN_NAMES["5"], section.stated.get("layer_types")
    if stated is None or not is_strict or not section.config_class.in_transformers:
        return
    if not isinstance(stated, list):
        if "layer_types" not in section.config_class.accepted:
            yield _refusal(section, "layer_types", f"must be a list, not {stated!r:.40}")
        return
    known = {*names.layer_types, *section.config_class.layer_types}
    if unknown := [name for name in stated if str(name) not in known]:
        fault = f"has {unknown[0]!r:.40}, which is not a type of layer that transformers knows"
        yield _refusal(section, "layer_types", fault)
    elif "sliding_attention" in stated and "sliding_window" not in section.settings:
        yield _refusal(
            section, "layer_types", "has sliding_attention, and no sliding_window is set"
        )


def _other_layer_types(section: Section) -> Iterator[Problem]:
    assert section.config_class
    lists: dict[str, Collection[str]] = {}
    if section.model_type != "deepseek_v4":  # whose class has names of its own
        lists["mlp_layer_types"] = KNOWN_NAMES["5"].mlp_layer_types
    if "indexer_types" in section.config_class.defaults:
        lists["indexer_types"] = _INDEXER_TYPES
    for key, known in lists.items():
        stated = section.stated.get(key)
        names = stated if isinstance(stated, list) else ()
        for name in [name for name in names if str(name) not in known][:1]:
            fault = f"has {name!r:.40}, and takes only {wording.listing(sorted(known))}"
            yield _refusal(section, key, fault)
