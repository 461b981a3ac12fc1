"""RoPE settings, as transformers' config classes and vLLM's rotary embeddings take them."""

from collections.abc import Iterator
from math import inf
from typing import TypeGuard

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, Consequence, Problem
from repack.engines.readers.tables import registries_around
from repack.engines.releases import Release
from repack.model.config_classes import KNOWN_NAMES, ConfigClass, sections, text_section

_OLD_NAMES = {"su": "longrope", "mrope": "default"}
_FACTOR_LISTS = ("short_factor", "long_factor")
_POSITIVE = (
    *("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "partial_rotary_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow"),
)
_NUMBERS = ("attention_factor", "mscale", "mscale_all_dim")
_YARN_RAMP = ("beta_fast", "beta_slow")
_SHARED = ("rope_theta", "partial_rotary_factor")
"""These may also stand beside the RoPE settings, in the config itself."""


def rope_problems(config: Json, release: Release) -> Iterator[Problem]:
    section = text_section(config)
    config_class, stated, settings = section.config_class, section.stated, section.settings
    key = "rope_scaling" if stated.get("rope_scaling") else "rope_parameters"
    rope = stated.get(key) or {}
    if not isinstance(rope, dict):
        yield _invalid(f"{key} must be an object or null, not {rope!r:.40}")
    elif config_class and config_class.rope_types is not None:
        shared = {name: stated[name] for name in _SHARED if stated.get(name) is not None}
        shared |= {"rope_theta": stated["rope_theta"]} if "rope_theta" in stated else {}
        is_by_layer = rope.keys().isdisjoint(("rope_type", "type", *_SHARED))
        parts = [part for part in rope.values() if is_by_layer and isinstance(part, dict)]
        for name, part in rope.items():
            if name.endswith("_attention") and not (part is None or (part and part in parts)):
                yield _invalid(f"{key}.{name:.40} must hold that layer's RoPE settings")
        for part in parts or [rope]:
            yield from _rope_type_problems(key, shared | part, settings, config_class, release)
        yield from _numbers(shared)
        if section.model_type == "gpt_oss" and rope and not rope.keys() >= {*_YARN_RAMP}:
            yield _invalid(f"gpt_oss needs {wording.listing(_YARN_RAMP)} in {key}")
    for tower in (each for each in sections(config) if each.path and each.path != section.path):
        own = tower.stated.get("rope_parameters")
        if isinstance(own, dict) and not isinstance(own.get("rope_type", ""), str):
            yield _invalid(f"{'.'.join(tower.path)} must name its rope_type in text")
        yield from _numbers(own) if isinstance(own, dict) else ()


def _invalid(reason: str, consequence: Consequence = REFUSED) -> Problem:
    return Problem(consequence, f"{CONFIG}: {reason}.", code="invalid-config")


def _rope_type_problems(
    key: str, rope: Json, settings: Json, config_class: ConfigClass, release: Release
) -> Iterator[Problem]:
    stated = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(stated, str):
        yield _invalid(f"{key} must name its rope_type in text, not {stated!r:.40}")
        return
    renamed = (config_class.rope_types or {}).get(stated, stated)
    rope_type, old = _OLD_NAMES.get(renamed, renamed), rope.get("type", stated)
    required = KNOWN_NAMES["5"].rope_keys.get(rope_type)
    known = {"default", *_OLD_NAMES.values()}.union(
        *(registry.rope_types for registry in registries_around(release))
    )
    if not rope_type:
        yield _invalid(f"the config class of this model does not take the rope_type {stated!r:.40}")
    elif _OLD_NAMES.get(str(old), old) != rope_type:
        yield _invalid(f"{key} is read as {rope_type!r:.40}, and its type is {old!r:.40}")
    elif rope_type not in known:
        yield _invalid(f"{key} has the rope_type {stated!r:.40}, which {release} does not know")
    elif required is None:
        yield _invalid(
            f"{key} has the rope_type {stated}, which only some model classes know", NOT_KNOWN
        )
    elif missing := [name for name in required if rope.get(name) is None]:
        yield _invalid(f"{key} of the type {stated} needs {wording.listing(missing)}")
    elif rope_type == "longrope":
        yield from _factor_lists(key, rope, settings, config_class)
    yield from _numbers(rope)
    yield from _mrope(key, rope, settings)


def _mrope(key: str, rope: Json, settings: Json) -> Iterator[Problem]:
    """Multimodal RoPE shares the rotated pairs among time, height and width."""
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        yield _invalid(f"{key}.{nested[0]:.40} must not be an object")
    if (sizes := rope.get("mrope_section")) is None:
        return
    width, share = settings.get("head_dim"), rope.get("partial_rotary_factor")
    share = share or settings.get("partial_rotary_factor")
    if not (isinstance(sizes, list) and all(type(size) is int for size in sizes)):
        yield _invalid(f"{key}.mrope_section must be a list of whole numbers, not {sizes!r:.40}")
    elif type(width) is int and sizes:
        shares = [share] if _is_number(share) and 0 < share <= 1 else [1, 0.5, 0.25]
        if sum(sizes) not in (pairs := [int(width * each) // 2 for each in shares]):
            yield _invalid(f"{key}.mrope_section adds up to {sum(sizes)}, and not to {pairs[0]}")


def _numbers(rope: Json) -> Iterator[Problem]:
    for name in (*_POSITIVE, *_NUMBERS):
        value, least = rope.get(name), 0 if name in _POSITIVE else -inf
        is_stated = value is not None or (name in _SHARED and name in rope)
        if is_stated and not (_is_number(value) and least < value < inf):
            kind = "a positive number" if name in _POSITIVE else "a number"
            yield _invalid(f"RoPE's {name} must be {kind}, not {value!r:.40}")
    if _is_number(share := rope.get("partial_rotary_factor")) and share > 1:
        yield _invalid(f"partial_rotary_factor must be at most 1, not {share}")


def _factor_lists(
    key: str, rope: Json, settings: Json, config_class: ConfigClass
) -> Iterator[Problem]:
    """One factor for each pair of rotated channels."""
    hidden, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    share = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
    if not (type(hidden) is type(heads) is int and heads > 0 and _is_number(share) and share <= 1):
        return
    stated = (settings.get(name) for name in ("qk_rope_head_dim", "head_dim"))
    widths = {"the head size": next((w for w in stated if type(w) is int), hidden // heads)}
    if config_class.rope_ignores_head_dim:
        widths["hidden_size over num_attention_heads"] = hidden // heads
    for name in _FACTOR_LISTS:
        factors = rope[name]
        if not isinstance(factors, list) or not all(map(_is_number, factors)):
            yield _invalid(f"{key}.{name} must be a list of numbers, not {factors!r:.40}")
            return
        for origin, width in widths.items():
            if len(factors) != (wanted := int(width * share) // 2):
                yield _invalid(
                    f"{key}.{name} has {len(factors)} entries, and {origin} needs {wanted}"
                )
                return


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
