"""What a release asks of the config and the flags, on any GPU."""

from collections.abc import Iterator
from dataclasses import replace

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines import features
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, TO_DENSE, has_sparse_targets
from repack.engines.layers import quantizes_at_load
from repack.engines.methods import AT_LOAD, handling_of
from repack.engines.model_class import was_built
from repack.engines.problem import REFUSED, WRONG_NUMBERS, Problem
from repack.engines.readers.registry import architecture_problems, lacking_method
from repack.engines.readers.rope import rope_problems
from repack.engines.target import Target
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.formats.spec import FP8_PER_TENSOR
from repack.model.model import Model
from repack.model.needs import DropKvScheme, Relabel

_UNSTATED_FORMATS = (None, "dense", "mixed-precision")


def config_problems(model: Model, target: Target) -> Iterator[Problem]:
    yield from architecture_problems(model.config, target, was_built=was_built(model, target))
    yield from rope_problems(model.config, target.release)
    yield from _flags(model, target)
    yield from _online_rotations(model, target)
    if model.method.raw:
        yield from _foreign_formats(model, target)
    if model.method.formats:
        yield from _settings(model, target)
        yield from _compressed_tensors(model, target)
        yield from _cache_scheme(model)


def _flags(model: Model, target: Target) -> Iterator[Problem]:
    release, method = target.release, model.method
    is_dense = model.architecture and not model.architecture.experts
    if target.expert_parallel and not release.has(features.EXPERT_PARALLEL):
        yield Problem(
            REFUSED,
            release.lacks(features.EXPERT_PARALLEL, "expert parallelism"),
            code="flag-conflict",
        )
    elif (
        target.expert_parallel and is_dense and release.has(features.EXPERT_PARALLEL_NEEDS_EXPERTS)
    ):
        yield Problem(
            REFUSED,
            'The model has no experts: "Number of experts in the model must be greater than 0 '
            'when expert parallelism is enabled".',
            code="flag-conflict",
        )
    named = (target.quantization or "").removesuffix("_marlin")
    if named in ("", method.name) or quantizes_at_load(model, target) or model.config_errors:
        return
    if not method.raw:
        message = f'The model is not quantized: "Cannot find the config file for {named}".'
        yield Problem(REFUSED, message, code="flag-conflict")
        return
    stated = method.raw.get("quant_method", method.name)
    yield Problem(
        REFUSED,
        f'The engine stops with "Quantization method specified in the model config '
        f"({stated!s:.40}) does not match the quantization method specified in the "
        f'`quantization` argument ({target.quantization})".',
        code="flag-conflict",
        cures=(TO_DENSE,) if named == AT_LOAD.name else (),
    )


def _online_rotations(model: Model, target: Target) -> Iterator[Problem]:
    if not model.method.rotations:
        return
    release = target.release
    rotated = [name for name in model.modules if model.method.rotations_of([name], "Linear")]
    if not release.has(features.ONLINE_ROTATIONS):
        message = release.lacks(features.ONLINE_ROTATIONS, "rotations at run time")
        yield Problem(REFUSED, message, rotated, code="online-rotation")
        return
    if target.tp > 1:
        message = 'vLLM stops with "Online transforms with tensor parallelism is not supported".'
        yield Problem(REFUSED, message, rotated, code="online-rotation")
    if biased := [name for name in rotated if "bias" in model.modules[name].parts]:
        message = (
            "These modules have a bias and a rotation at run time. vLLM loads them, and stops with "
            '"assert bias is None" at the first forward pass.'
        )
        yield Problem(REFUSED, message, biased, code="online-rotation")


def _foreign_formats(model: Model, target: Target) -> Iterator[Problem]:
    release, method = target.release, model.method
    name = _stated_name(model) if method.unsupported else method.name
    if name and (lack := lacking_method(name, release)):
        cures = () if method.unsupported else (TO_COMPRESSED_TENSORS, TO_DENSE)
        yield Problem(REFUSED, lack, code="unsupported-format", cures=cures)
    span = handling_of(method).layouts.get(method.layout or "", features.ALWAYS)
    if not release.has(span):
        message = (
            f"{release.lacks(span, f'the {method.layout} layout of {method.name}')} It does not "
            "check that setting, and misreads the weights or fails on their names."
        )
        yield Problem(WRONG_NUMBERS, message, code="unsupported-format")


def _stated_name(model: Model) -> str:
    name = str(model.method.raw.get("quant_method") or "")
    return name.lower().replace("compressed_tensors", "compressed-tensors")


def _unread_config(model: Model, target: Target) -> str | None:
    """Why the engine does not take the config for what it is, if it does not."""
    method, name = model.method, _stated_name(model)
    algorithms = handling_of(method).side_file_algorithms
    if method.origin in method.side_files and algorithms:
        if method.algorithm not in algorithms:
            return f"From {method.origin} alone, the engine does not take {method.algorithm:.40}."
    elif method.origin in SIDE_CONFIGS:
        if not (target.quantization and method.origin in method.side_files):
            return (
                f"The quantization config is in {method.origin} only. The engine looks in "
                f"{CONFIG}, takes the model to be unquantized, and fails on a packed tensor."
            )
    elif not name and "quantization" in method.raw:
        return None  # ModelOpt's side file, pasted into config.json, needs no quant_method
    elif name != method.name and lacking_method(name, target.release):
        found = f"names the method {name!r:.40}" if name else "has no quant_method"
        return f"The quantization config {found}, so the engine does not know it for {method.name}."
    return None


def _settings(model: Model, target: Target) -> Iterator[Problem]:
    method = model.method
    if message := _unread_config(model, target):
        yield Problem(REFUSED, message, code="missing-setting", cures=(Relabel(),))
    optional = ("sym",) if target.release.has(features.PLAIN_GPTQ) else ()
    if missing := [key for key in method.missing_keys if key not in optional]:
        yield Problem(
            REFUSED,
            f"The quantization config has no {wording.listing(missing, 'or')}. The engine stops "
            f"with \"Cannot find any of ['{missing[0]}'] in the model's quantization config\".",
            code="missing-setting",
            cures=(Relabel(), TO_COMPRESSED_TENSORS),
        )


def _compressed_tensors(model: Model, target: Target) -> Iterator[Problem]:
    raw = model.method.raw
    if has_sparse_targets(model) and target.release.has(features.REFUSES_SPARSITY_CONFIG):
        is_stored_dense = raw["sparsity_config"].get("format", "dense") == "dense"
        if is_stored_dense and raw.get("format") != "marlin-24":  # others are refused by format
            yield Problem(
                REFUSED,
                f"{target.release} refuses any sparsity_config that has targets, though the "
                "weights are stored dense. "
                + target.release.stops_with(
                    vllm="Sparsity support has been removed",
                    sglang="CompressedTensors24 is not supported now",
                ),
                code="sparsity-refused",
                cures=(Relabel(),),
            )
    groups = model.method.config_groups.values()
    if any(_lacks_format(group, raw) for group in groups):
        yield Problem(
            REFUSED,
            "The quantization config does not name the format of its weights. The engine stops "
            'with "No compressed-tensors compatible scheme was found".',
            code="missing-setting",
            cures=(Relabel(),),
        )


def _cache_scheme(model: Model) -> Iterator[Problem]:
    cache = model.method.kv_scheme
    if cache and replace(cache, dynamic=False, per_head=False) != FP8_PER_TENSOR:
        yield Problem(
            REFUSED,
            f"The engine's KV cache takes symmetric fp8 per tensor or per head, not {cache}.",
            code="kv-cache-refused",
            cures=(DropKvScheme(),),
        )


def _lacks_format(group: Json, raw: Json) -> bool:
    weights = group.get("weights")
    is_attention = all(target.endswith("Attention") for target in group["targets"])
    if not weights or is_attention:
        return False
    format, is_float = group.get("format") or raw.get("format"), weights.get("type") == "float"
    if format == "naive-quantized":
        return not is_float and not group.get("input_activations")
    return format in _UNSTATED_FORMATS and not (is_float and weights.get("num_bits") == 4)
