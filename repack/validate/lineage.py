"""What a quantized model should have kept from its base, and what is safe to take back."""

import numpy as np

from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.errors import CheckpointError
from repack.model.model import Model
from repack.model.needs import CopyTensors, Need
from repack.model.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    VOCABULARIES,
)

_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")
_NORM_TOLERANCE = 0.01  # quantizers cast between float16 and bfloat16


def kinship_fault(model: Model, base: Model) -> str | None:
    """Why `base` cannot be what `model` was made from. Widths and heads may have been padded."""
    if not base.config:
        return "it has no config that can be read"
    if not (model.architecture and base.architecture):
        kinds = model.config.get("model_type"), base.config.get("model_type")
        is_same = kinds[0] == kinds[1] or not model.config
        return None if is_same else f"it is a {kinds[1]!r:.40}, not a {kinds[0]!r:.40}"
    ours, theirs = model.architecture.geometry, base.architecture.geometry
    for what, here, there in (
        ("hidden_size", ours.hidden, theirs.hidden),
        ("num_hidden_layers", ours.layers, theirs.layers),
        ("number of experts", ours.experts, theirs.experts),
    ):
        if here != there:
            return f"its {what} is {there:,}, not {here:,}"
    return None


def true_base(model: Model, base: Model | None) -> Model | None:
    return base if base and model.config and not kinship_fault(model, base) else None


def lost_side_files(model: Model, base: Model | None) -> list[str]:
    """The base's files that loaders read, unless the model has the same in another form."""
    if (base := true_base(model, base)) is None:
        return []
    files, side = model.checkpoint.store.files, model.side_files
    wanted = [GENERATION_CONFIG, TOKENIZER_CONFIG]
    if not side.has_vocabulary:
        wanted += _TOKENIZER_FILES
    if side.chat_template is None:
        wanted += CHAT_TEMPLATE, "chat_template.json"
    if PROCESSOR_CONFIGS[1] not in files or PROCESSOR_CONFIGS[1] in base.checkpoint.store.files:
        wanted += *PROCESSOR_CONFIGS, "video_preprocessor_config.json"
    return [name for name in wanted if name in base.checkpoint.store.files and name not in files]


def restoring(model: Model, base: Model | None, names: list[str]) -> tuple[Need, ...]:
    """Copies these modules and tensors from the base, if they would be the same there."""
    if (base := true_base(model, base)) is None:
        return ()
    tensors = []
    for name in names:
        module = model.modules.get(name)
        is_module = name in base.modules
        tensor = base.checkpoint.tensors.get(f"{name}.weight" if is_module else name)
        if tensor is None or (is_module and tensor.dtype not in FLOAT_DTYPES):
            return ()
        if module and module.declared.weights:
            return ()
        tensors.append(tensor.name)
    return (CopyTensors(tuple(tensors)),) if _keeps_norms(model, base) else ()


def _keeps_norms(model: Model, base: Model) -> bool:
    """Smoothing and rotation rewrite the norms, and the base's tensors then no longer fit."""
    if not (model.checkpoint.store.folder and base.checkpoint.store.folder):
        return False
    for name in model.tensors.keys() & base.tensors.keys():
        ours, theirs = model.tensors[name], base.tensors[name]
        if name.endswith("norm.weight") and {ours.dtype, theirs.dtype} <= {*FLOAT_DTYPES}:
            try:
                pair = ours.array().astype(np.float32), theirs.array().astype(np.float32)
            except CheckpointError:
                return False
            if ours.shape != theirs.shape or not np.allclose(*pair, _NORM_TOLERANCE, 1e-4):
                return False
    return True
