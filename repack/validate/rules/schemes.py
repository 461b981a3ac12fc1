"""Quantization settings that vLLM's parsers, or the compressed-tensors that it pins, refuse."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from repack import wording
from repack.checkpoint.json_file import Json
from repack.engines.problem import (
    EVERY_READER,
    NOT_KNOWN,
    OTHER_LOADERS,
    REFUSED,
    TRANSFORMERS,
    Problem,
)
from repack.engines.readers.shapes import SHAPES, misfits
from repack.engines.readers.tables import ARGUMENTS, GRID, Arguments, registry_of
from repack.engines.target import Target
from repack.formats.methods.detect import describe_origin
from repack.model.accepted import Accepted, must_be, respellings
from repack.model.model import Model
from repack.model.needs import Need
from repack.validate.edits import Path, edit_quantization
from repack.validate.shapes import misfit_problems
from repack.validate.subject import Subject, config_rule

_SCHEME_KEYS = ("weights", "input_activations", "output_activations")
_GROUP_KEYS = {"targets", "format", *_SCHEME_KEYS}
_NEEDLESS = {"scale_dtype": (None,), "zp_dtype": (None, "torch.int8")}
_FP4_DTYPES = ("torch.float8_e4m3fn", "torch.uint8")
"""A reader that has no key for the dtypes of FP4's scales takes them to be these."""

_WORDS = {"activation_scheme": Accepted((), words=("static", "dynamic"))}
_FLOAT_BITS = (4, 6, 8, 16, "4", "8")
_DYNAMIC = (True, "true", "local")
_NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def _groups(model: Model) -> Iterator[tuple[Path, Json]]:
    for name, group in model.method.config_groups.items():
        yield ("config_groups", name), group


def _schemes(model: Model) -> Iterator[tuple[Path, Json]]:
    """Those that vLLM hands to compressed-tensors."""
    for path, group in _groups(model):
        if not _is_attention(group):
            yield from (((*path, key), group[key]) for key in _SCHEME_KEYS if group.get(key))


def _is_attention(group: Json) -> bool:
    return len(group["targets"]) == 1 and group["targets"][0].endswith("Attention")


def _pinned(subject: Subject) -> tuple[str, Arguments] | None:
    """The earliest releases have a copy of their own, which checks little."""
    version = registry_of(subject.target.release).compressed_tensors
    return (f"compressed-tensors {version}", ARGUMENTS[version]) if version else None


def _deleting(model: Model, paths: list[Path]) -> tuple[Need, ...]:
    return tuple(edit for path in paths for edit in edit_quantization(model, path, delete=True))


def _clash(scheme: Json, arguments: Arguments) -> str | None:
    """What compressed-tensors says of the settings together."""
    size, dynamic = scheme.get("group_size"), scheme.get("dynamic") or False
    point = {
        "strategy": scheme.get("strategy") and str(scheme["strategy"]).lower(),
        "group_size": 128 if isinstance(size, int | float) and size > 0 else size,
        "block_structure": scheme.get("block_structure") and [128, 128],
        "dynamic": dynamic.lower() if isinstance(dynamic, str) else bool(dynamic),
        "actorder": scheme.get("actorder") and "weight",
    }
    position = 0
    for key, values in GRID.items():
        if point[key] not in values:
            return None
        position = position * len(values) + values.index(point[key])
    number = arguments.outcomes[position]
    return arguments.refusals[number - 1] if number else None


@config_rule(
    remedy="Correct the value, or restore the config from the quantizer's output.",
    symptoms=(r"validation errors? for Quantization(Args|Scheme|Config)",),
)
def invalid_scheme(subject: Subject) -> Iterator[Problem]:
    """A quantization setting has the wrong type, or does not go with the others.

    Schemes are judged as the release of compressed-tensors that the target pins would judge them.
    """
    model = subject.model
    origin = describe_origin(model.method.origin)
    if model.method.unsupported:
        return
    if shape := SHAPES.get(model.method.name):
        yield from misfit_problems(
            origin,
            misfits(model.method.raw, shape),
            partial(edit_quantization, model),
            is_recorded=_pinned(subject) == _pinned(replace(subject, target=Target())),
        )
    mistyped = [each for each in _typed_values(subject) if not each[2].takes(each[1])]
    for path, value, accepted in mistyped:
        meant = respellings(value, accepted)
        edits = (edit for right in meant for edit in edit_quantization(model, path, right))
        yield Problem(REFUSED, f"{origin}: {must_be(path, value, accepted)}.", needs=tuple(edits))
    for path, group in _groups(model):
        inputs = group.get("input_activations")
        if group["targets"] and not group.get("weights") and not _is_attention(group):
            yield Problem(
                REFUSED, f"{origin}: {'.'.join(path)} has no weights, and the engine needs them."
            )
        elif (weights := group.get("weights")) and weights.get("dynamic") in _DYNAMIC:
            is_refused = weights.get("num_bits") == 8 and inputs
            message = f"{origin}: {'.'.join(path)} calls its stored weights dynamic."
            static = edit_quantization(model, (*path, "weights", "dynamic"), False)
            yield Problem(REFUSED if is_refused else NOT_KNOWN, message, needs=static)
        elif weights and _is_nvfp4(weights) and not _is_nvfp4(inputs or weights):
            message = f"{origin}: {'.'.join(path)} has NVFP4 weights, and other activations."
            yield Problem(REFUSED, message)
        elif weights and _is_needlessly_two_level(weights):
            yield Problem(
                REFUSED,
                f"{origin}: {'.'.join(path)} has the strategy tensor_group, which the engine "
                "takes only for NVFP4.",
                needs=edit_quantization(model, (*path, "weights", "strategy"), "group"),
            )
    for path, scheme in _schemes(model):
        if scheme.get("type") == "float" and scheme.get("num_bits", 8) not in _FLOAT_BITS:
            bits = f"{scheme['num_bits']!r:.20}"
            yield Problem(REFUSED, f"{origin}: {'.'.join(path)} has floats of {bits} bits.")
    if not mistyped and (pinned := _pinned(subject)):
        for path, scheme in _schemes(model):
            if clash := _clash(scheme | {"actorder": None}, pinned[1]):
                message = f'{origin}: {pinned[0]} refuses {".".join(path)}: "{clash}".'
                yield Problem(REFUSED, message)


def _is_nvfp4(scheme: Json) -> bool:
    return all(str(scheme.get(key)).lower() == str(_NVFP4[key]) for key in _NVFP4)


def _is_needlessly_two_level(weights: Json) -> bool:
    return str(weights.get("strategy")).lower() == "tensor_group" and not _is_nvfp4(weights)


def _typed_values(subject: Subject) -> Iterator[tuple[Path, object, Accepted]]:
    method, pinned = subject.model.method, _pinned(subject)
    for key in _WORDS.keys() & method.raw.keys() & set().union(*method.required_keys):
        yield (key,), method.raw[key], _WORDS[key]
    for path, scheme in _schemes(subject.model) if pinned else ():
        for key, value in scheme.items():
            accepted = pinned[1].accepted.get(key) if pinned else None
            is_act_order = key == "actorder" and value in (True, "group", "dynamic")
            if accepted and not is_act_order:  # `act-order` has the cure for that
                yield (*path, key), value, accepted


@config_rule(
    remedy="Delete the keys, or upgrade the reader.",
    symptoms=(r"Extra inputs are not permitted", r"block_structure[\s\S]{0,80}valid string"),
)
def config_key_too_new(subject: Subject) -> Iterator[Problem]:
    """A compressed-tensors scheme has a key that some readers forbid.

    It is an error if the target's compressed-tensors forbids it, as 0.12.2 (vLLM 0.13) does
    `scale_dtype` and `zp_dtype`. On other targets those two are a warning if they only spell out
    their defaults. `fix` deletes the keys that say nothing.
    """
    model, pinned = subject.model, _pinned(subject)
    stated = {(*path, k): v for path, scheme in _schemes(model) for k, v in scheme.items()}
    is_strict = pinned is not None and pinned[1].forbids_other_keys
    unknown = [
        path for path in stated if pinned and is_strict and path[-1] not in pinned[1].accepted
    ]
    needless = [path for path, value in stated.items() if value in _NEEDLESS.get(path[-1], ())]
    if pinned and unknown:
        says_nothing = all(p in needless or stated[p] in (None, *_FP4_DTYPES) for p in unknown)
        yield Problem(
            REFUSED,
            f"{pinned[0]} does not know {wording.listing(map('.'.join, unknown))}, and "
            f"{subject.target.release} stops with `Extra inputs are not permitted`.",
            needs=_deleting(model, unknown) if says_nothing else (),
        )
    elif needless:
        keys = wording.listing(dict.fromkeys(path[-1] for path in needless))
        yield Problem(
            REFUSED,
            f"The config spells out the default of {keys}. compressed-tensors 0.12.2 (vLLM 0.13) "
            "stops with `Extra inputs are not permitted`.",
            needs=_deleting(model, needless),
            readers=(OTHER_LOADERS,),
        )
    extra = {
        (*p, key): group[key] for p, group in _groups(model) for key in group.keys() - _GROUP_KEYS
    }
    if extra:
        yield Problem(
            REFUSED,
            f"The engine ignores {wording.listing(map('.'.join, sorted(extra)))}, but "
            "transformers stops with `Extra inputs are not permitted`.",
            needs=_deleting(model, sorted(path for path, value in extra.items() if value is None)),
            readers=(TRANSFORMERS,),
        )


@config_rule(
    remedy="Set actorder to null. It changes nothing without groups.",
    symptoms=(r"Must use group.{0,40}activation ordering",),
)
def actorder_without_groups(subject: Subject) -> Iterator[Problem]:
    """A per-channel or per-tensor scheme has an activation order.

    llm-compressor 0.11 writes `actorder: static` on them. It is an error on the releases whose
    compressed-tensors refuses that, such as vLLM 0.22, and a warning on the others.
    """
    model, pinned = subject.model, _pinned(subject)
    ordered = {
        (*path, "actorder"): scheme
        for path, scheme in _schemes(model)
        if scheme.get("actorder") and scheme.get("group_size") in (None, -1)
    }
    if ordered:
        is_refused = pinned and any(_clash(scheme, pinned[1]) for scheme in ordered.values())
        who = f"{subject.target.release} refuses" if is_refused else "older readers refuse"
        yield Problem(
            REFUSED,
            f"{'.'.join(next(iter(ordered)))} is set on a scheme with no groups, which {who}.",
            needs=tuple(edit for path in ordered for edit in edit_quantization(model, path, None)),
            readers=EVERY_READER if is_refused else (OTHER_LOADERS,),
        )
