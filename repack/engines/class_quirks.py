"""What single classes of vLLM's refuse, and no generated table shows."""

from collections.abc import Iterator
from contextlib import suppress

from repack.checkpoint.checkpoint import CONFIG
from repack.engines.problem import REFUSED, Problem
from repack.errors import CheckpointError
from repack.formats.reading import FORMATS
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.needs import Convert, Densify, EditJson
from repack.model.settings import UntracedError

_CODE = "unsupported-architecture"
_ASSERTIONS = {
    "deepseek_v4": ("c.head_dim in (128, 512)", "a head_dim of 128 or 512"),
    "minimax_m3_vl": (
        "c.text_config.index_n_heads == c.text_config.num_key_value_heads"
        " and c.text_config.shared_intermediate_size == c.text_config.intermediate_size",
        "as many indexer heads as KV heads, and experts that are all of one width",
    ),
    "muse_glimmer": (
        "c.out_hidden_size == c.vision_config.hidden_size * c.vision_config.merge_size ** 2",
        "an out_hidden_size that is the width of its tower's merged patches",
    ),
}
"""What vLLM's class insists on and transformers' does not, as a formula and in words."""


def class_quirks(model: Model, architecture: Architecture) -> Iterator[Problem]:
    yield from _assertions(architecture)
    yield from _idle_experts(architecture)
    yield from _unsortable_qkv(model, architecture)
    yield from _renamed_codes(model, architecture)


def _assertions(architecture: Architecture) -> Iterator[Problem]:
    model_type = architecture.model_class.model_type
    formula, words = _ASSERTIONS.get(model_type, ("True", ""))
    with suppress(CheckpointError, UntracedError):  # other rules judge values that make no sense
        if not architecture.settings.evaluate(formula):
            message = f"vLLM builds {model_type} only with {words}."
            yield Problem(REFUSED, message, code=_CODE, remedy="Serve it with transformers.")


def _idle_experts(architecture: Architecture) -> Iterator[Problem]:
    """transformers gives Gemma 4 experts by a flag, and vLLM whenever they have a count."""
    text = architecture.text
    if text.get("enable_moe_block") is False and text.get("num_experts") is not None:
        message = "num_experts is set without enable_moe_block, so vLLM looks for experts."
        edit = EditJson(CONFIG, (*text.path.split(".")[:-1], "num_experts"), None)
        yield Problem(REFUSED, message, needs=(edit,), code="missing-setting")


def _unsortable_qkv(model: Model, architecture: Architecture) -> Iterator[Problem]:
    """BLOOM stores q, k and v head by head, and vLLM sorts every tensor of theirs like the rows."""
    for kind in model.kinds if architecture.model_type == "bloom" else ():
        encoding = kind[0].declared
        if not (encoding.weights and kind[0].name.endswith("query_key_value")):
            continue
        is_single = encoding.weights.global_scale or encoding.weights.strategy == "tensor"
        spans_heads = is_single or architecture.axes.head_dim % encoding.weights.block_rows
        if spans_heads or encoding.format == "pack-quantized":
            what = "a scale that spans heads" if spans_heads else "weight_shape"
            message = f"vLLM sorts these modules' tensors by head, and stops on {what}."
            yield Problem(REFUSED, message, [module.name for module in kind], code=_CODE)


def _renamed_codes(model: Model, architecture: Architecture) -> Iterator[Problem]:
    """Kimi Linear's loader calls every `weight_packed` `weight`, unless its experts have one."""
    kinds = model.kinds if architecture.model_type == "kimi_linear" else ()
    packed = [kind for kind in kinds if FORMATS[kind[0].declared.format].main == "weight_packed"]
    if packed and not any(first.slot and first.slot.blueprint.experts for first, *_ in packed):
        names = tuple(module.name for kind in packed for module in kind)
        message = "vLLM loads packed modules of kimi_linear only if its experts are packed too."
        yield Problem(REFUSED, message, names, code=_CODE, cures=(Convert("gptq"), Densify(names)))
