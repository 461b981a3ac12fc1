"""Configs that are malformed, that repack does not model, or that contradict themselves."""

from collections.abc import Iterator
from math import inf

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.problem import (
    EVERY_READER,
    NOT_KNOWN,
    OTHER_LOADERS,
    REFUSED,
    TRANSFORMERS,
    WRONG_NUMBERS,
    Problem,
)
from repack.engines.readers.registry import lacking_method
from repack.engines.readers.tables import registry_of
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.model.architecture import Architecture
from repack.model.config_classes import text_settings
from repack.model.identify import text_config
from repack.model.needs import EditJson
from repack.validate.config_values import setting_problems
from repack.validate.edits import edit_text_settings
from repack.validate.rule import RULES
from repack.validate.subject import Subject, config_rule, header_rule

_SHARED_KEYS = ("bits", "group_size", "sym", "desc_act", "checkpoint_format", "zero_point")


@config_rule(
    remedy="Correct the value, or restore the file from the quantizer's output.",
    symptoms=(
        r"Validation error for field '\w+'",
        r"module 'torch' has no attribute '[\w.]+'",
        r"Missing required keys in `rope_parameters`|Unknown RoPE scaling type",
        r"Padding_idx must be within num_embeddings",
        r"must be equal to the number of .?layer",
    ),
)
def invalid_config(subject: Subject) -> Iterator[Problem]:
    """A value in the config is missing, of the wrong type, or at odds with another.

    Types and names are judged as the model type's config class in transformers judges them. `fix`
    rewrites a value that has only one reading, such as `512.0` for 512 or `bf16` for `bfloat16`.
    """
    model = subject.model
    yield from (Problem(REFUSED, f"{error}.") for error in model.config_errors)
    is_named = isinstance(model.config.get("model_type"), str) or model.unknown_format
    if model.config and not is_named:
        yield Problem(
            REFUSED, f"{CONFIG} names no model_type, so transformers cannot tell what it describes."
        )
    if not model.config_errors:
        yield from setting_problems(model.config, subject.target.release)
    if architecture := model.architecture:
        faults = _unusable_values(architecture)
        yield from (Problem(REFUSED, f"{CONFIG}: {fault}.") for fault in faults)
        yield from _refused_by_transformers(architecture)


def _unusable_values(architecture: Architecture) -> Iterator[str]:
    text, experts, layers = architecture.text, architecture.experts, architecture.layers
    heads, kv_heads = architecture.axes.heads()
    if not kv_heads or (heads % kv_heads and not architecture.has_latent_attention):
        yield f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"
    else:
        yield from _uneven_groups(architecture)
    layer_types = text.raw.get("layer_types")
    if isinstance(layer_types, list) and len(layer_types) != layers:
        yield f"layer_types has {len(layer_types)} entries, and num_hidden_layers is {layers}"
    for key in (
        "rms_norm_eps",
        "max_position_embeddings",
        "num_hidden_layers",
        "hidden_size",
        "vocab_size",
    ):
        value = text.raw.get(key)
        if isinstance(value, int | float) and not 0 < value < inf:
            yield f"{key} must be a positive number, not {value!r:.40}"
    chosen = text.raw.get("num_experts_per_tok", 1)
    if experts and not isinstance(chosen, str | float) and chosen not in range(1, experts + 1):
        yield f"num_experts_per_tok must be from 1 to {experts:,}, not {chosen!r:.40}"


def _uneven_groups(architecture: Architecture) -> Iterator[str]:
    """Some layers have KV heads of their own, which the query heads must share out among too."""
    fused = [b for b in architecture.inventory.blueprints if b.spec.kind and b.fused_role == "qkv"]
    queries, keys = ({b.matrix[0] for b in fused if b.role == role} for role in "qk")
    if len(queries) == 1 and (uneven := [rows for rows in keys if rows and min(queries) % rows]):
        yield f"some layers have {uneven[0]} rows of keys to {min(queries)} of queries"


def _refused_by_transformers(architecture: Architecture) -> Iterator[Problem]:
    """What its model class raises. vLLM builds that class for some architectures."""
    readers = (TRANSFORMERS,) if architecture.model_class.is_native else EVERY_READER
    for refusal in architecture.model_refusals():
        yield Problem(REFUSED, f'{CONFIG}: transformers stops with "{refusal}".', readers=readers)


@config_rule(
    "warning",
    remedy="Check the model that it was made from, or quantize that with llm-compressor, whose "
    "formats repack reads.",
)
def unknown_format(subject: Subject) -> Iterator[Problem]:
    """The weights are in a format, or use a setting, that repack does not model.

    Nothing is known to be wrong, but nothing can be vouched for, so the verdict is `incomplete`.
    repack reads floats, compressed-tensors, GPTQ, AWQ's gemm layout, FP8, ModelOpt, auto-round,
    Quark and gpt-oss's MXFP4, in safetensors.
    """
    if unknown := subject.model.unknown_format:
        message = (
            f"repack does not model {unknown}. It checked the files, the config and the "
            "tokenizer, but no tensor."
        )
        if unknown.startswith("GGUF") and (lack := lacking_method("gguf", subject.target.release)):
            message += f" {lack} It refuses this file unless a plugin adds that."
        yield Problem(NOT_KNOWN, message)


@config_rule("warning", remedy="Ask the engine itself, with --engine-python PYTHON.")
def unknown_architecture(subject: Subject) -> Iterator[Problem]:
    """transformers has no class for the architecture, so nothing says which tensors it has.

    Every rule that needs no geometry still runs, the value scan included. The verdict is
    `incomplete` at best.
    """
    if unknown := subject.model.unknown_architecture:
        skipped = sorted(code for code, rule in RULES.items() if rule.needs_geometry)
        yield Problem(
            NOT_KNOWN,
            f"repack does not model {unknown}. These rules need its geometry and did not run: "
            f"{', '.join(skipped)}.",
        )


@config_rule(remedy="State the RoPE settings under both the old and the new keys.")
def rope_settings(subject: Subject) -> Iterator[Problem]:
    """transformers 4 and 5 would read different RoPE settings from this config.

    Version 5 writes `rope_parameters`. Version 4, which older vLLM releases use, reads only
    `rope_theta` and `rope_scaling`, and falls back to a default without a word. Settings that are
    stated only the new way are reported only for those releases.
    """
    settings = text_config(subject.model.config)
    rope = settings.get("rope_parameters")
    if not isinstance(rope, dict) or not isinstance(rope.get("rope_theta"), int | float):
        return
    base, stated = rope["rope_theta"], settings.get("rope_theta")
    reads_old_keys = registry_of(subject.target.release).transformers < 5
    if stated is not None and stated != base:
        yield Problem(
            WRONG_NUMBERS,
            f"rope_parameters.rope_theta is {base!r}, and rope_theta is {stated!r:.40}. "
            "transformers 5 reads the first, and 4 the second.",
            remedy="Keep the value that the base model has.",
            readers=EVERY_READER if reads_old_keys else (OTHER_LOADERS,),
        )
        return
    default = text_settings(subject.model.config).get("rope_theta")
    wanted: Json = {"rope_theta": base} if base != default else {}
    if rope.get("rope_type", "default") != "default" and not settings.get("rope_scaling"):
        wanted["rope_scaling"] = {key: rope[key] for key in rope if key != "rope_theta"}
    if wanted and reads_old_keys:
        yield Problem(
            WRONG_NUMBERS,
            f"Only rope_parameters gives the RoPE settings (base {base:,.0f}). "
            f"{subject.target.release} looks for {wording.listing(wanted)}, and quietly uses "
            "its default.",
            needs=edit_text_settings(subject.model, wanted),
        )


@header_rule("warning", remedy="Make the two files agree.")
def side_config_differs(subject: Subject) -> Iterator[Problem]:
    """quantize_config.json, or a file like it, contradicts the quantization config in config.json.

    vLLM and transformers read config.json. AutoGPTQ and GPTQModel read the side file.
    """
    model = subject.model
    raw = model.method.raw
    for name in SIDE_CONFIGS:
        side = model.side_files.json(name) if raw else {}
        if keys := [
            key for key in _SHARED_KEYS if key in side and raw.get(key, side[key]) != side[key]
        ]:
            is_confirmed = all(
                module.spec and module.spec.encoding.weights == module.declared.weights
                for module, *_ in model.kinds
            )
            is_settled = is_confirmed and {"bits", "group_size"}.issuperset(keys)
            pairs = (f"{key} is {side[key]!r:.20}, not {raw[key]!r:.20}" for key in keys)
            yield Problem(
                WRONG_NUMBERS,
                f"{name} differs from {CONFIG}: {wording.listing(pairs)}.",
                needs=tuple(EditJson(name, (key,), raw[key]) for key in keys if is_settled),
                readers=(OTHER_LOADERS,),
            )
