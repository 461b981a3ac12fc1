"""What a quantized model should have kept from its base, and what is safe to take back."""

from collections.abc import Iterable

import msgspec
import numpy as np

from repack import wording
from repack.checkpoint.tensor import FLOAT_DTYPES, Array
from repack.errors import CheckpointError
from repack.model.model import Model
from repack.model.names import stem_of
from repack.model.needs import CopyTensors, Need
from repack.model.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    VOCABULARIES,
)
from repack.wording import layer_of

_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")
_NORM_TOLERANCE = 0.01  # quantizers cast between float16 and bfloat16
_SAMPLED_ROWS = 128
_SAMPLED_MODULES = 12
_RENAMED_SHARE = 0.01  # fine-tuners give reserved tokens new names


class _Pieces(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    merges: list[str | tuple[str, str]] = []

    def ids(self) -> dict[str, int]:
        if isinstance(self.vocab, dict):
            return self.vocab
        return {piece: number for number, (piece, _) in enumerate(self.vocab)}

    def merge_set(self) -> set[str]:
        return {merge if isinstance(merge, str) else " ".join(merge) for merge in self.merges}


class _TokenizerFile(msgspec.Struct):
    model: _Pieces


def base_mismatch(model: Model, base: Model) -> str | None:
    """Why `base` cannot be what `model` was made from. Widths and heads may have been padded."""
    if not base.config:
        return "it has no config that can be read"
    if not (model.architecture and base.architecture):
        kinds = model.config.get("model_type"), base.config.get("model_type")
        is_same = kinds[0] == kinds[1] or not model.config
        return None if is_same else f"it is a {kinds[1]!r:.40}, not a {kinds[0]!r:.40}"
    ours, theirs = model.architecture, base.architecture
    for what, here, there in (
        ("hidden_size", ours.size("hidden_size"), theirs.size("hidden_size")),
        ("num_hidden_layers", ours.layers, theirs.layers),
        ("number of experts", ours.experts, theirs.experts),
    ):
        if here != there:
            return f"its {what} is {there:,}, not {here:,}"
    return None


def matching_base(model: Model, base: Model | None) -> Model | None:
    return base if base and model.config and not base_mismatch(model, base) else None


def spellings(model: Model, name: str) -> list[str]:
    """The names that a module or a vector may have in another save of the same model."""
    module, architecture = model.modules.get(name), model.architecture
    slot = module.slot if module else architecture and architecture.vectors.get(name)
    names = [name, *(slot.other_names(name) if slot else ())]
    return [name, *(stem_of(each).replace(".vision_model.", ".") for each in names)]


def names_in_base(
    model: Model, base: Model, names: Iterable[str], theirs: Iterable[str]
) -> dict[str, str]:
    """For each of the model's `names` that one of `theirs` stands for, that one."""
    theirs = list(theirs)
    known = {each: name for name in theirs for each in spellings(base, name)}
    known |= {name: name for name in theirs}
    found = (
        (name, next(filter(None, map(known.get, spellings(model, name))), None)) for name in names
    )
    return {name: other for name, other in found if other}


def lost_side_files(model: Model, base: Model | None) -> list[str]:
    """The base's files that loaders read, unless the model has the same in another form."""
    if (base := matching_base(model, base)) is None:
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


def tokenizer_change(model: Model, base: Model | None) -> str | None:
    """What tokenizer.json has lost of the base's, as the rest of a sentence about it."""
    base = matching_base(model, base)
    if not (base and model.side_files.tokenizer and base.side_files.tokenizer):
        return None
    contents = model.side_files.tokenizer_bytes, base.side_files.tokenizer_bytes
    if contents[0] == contents[1]:
        return None
    try:
        ours, theirs = (msgspec.json.decode(each, type=_TokenizerFile).model for each in contents)
    except msgspec.DecodeError:
        return None  # `invalid-side-file` reports it
    ids, base_ids = ours.ids(), theirs.ids()
    if moved := [token for token, number in base_ids.items() if ids.get(token, number) != number]:
        tokens = wording.count(len(moved), "token")
        return f"gives {tokens} other ids than the base's does, such as {moved[0]!r:.40}"
    for what, here, there in (
        ("tokens", ids.keys(), base_ids.keys()),
        ("merges", ours.merge_set(), theirs.merge_set()),
    ):
        if (lost := len(there - here)) > _RENAMED_SHARE * len(there):
            return f"lacks {lost:,} of the base's {len(there):,} {what}"
    return None


def needs_to_restore(model: Model, base: Model | None, names: list[str]) -> tuple[Need, ...]:
    """Copies these modules and tensors from the base, if they would be the same there."""
    if (base := matching_base(model, base)) is None:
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
    fits = _keeps_norms(model, base) and _keeps_channels(model, base, names)
    return (CopyTensors(tuple(tensors)),) if fits else ()


def _keeps_norms(model: Model, base: Model) -> bool:
    """Smoothing and rotation rewrite the norms, and the base's tensors then no longer fit."""
    if not (model.checkpoint.store.folder and base.checkpoint.store.folder):
        return False
    for name in model.tensors.keys() & base.tensors.keys():
        ours, theirs = model.tensors[name], base.tensors[name]
        if _is_norm(name) and {ours.dtype, theirs.dtype} <= {*FLOAT_DTYPES}:
            try:
                pair = ours.array().astype(np.float32), theirs.array().astype(np.float32)
            except CheckpointError:
                return False
            if ours.shape != theirs.shape or not np.allclose(*pair, _NORM_TOLERANCE, 1e-4):
                return False
    return True


def _keeps_channels(model: Model, base: Model, lost: list[str]) -> bool:
    """The norms that would show smoothing may be the very ones that are lost. Matrices show it too.

    Each layer that lost a norm must have a matrix to compare, and none may be rescaled.
    """
    layers: dict[str, list[str]] = {}
    for name, module in model.modules.items():
        ours, theirs = module.spec, base.modules[name].spec if name in base.modules else None
        if ours and theirs and ours.shape == theirs.shape:
            layers.setdefault(layer_of(name), []).append(name)
    asked = {layer_of(name) for name in lost if _is_norm(name)} - {""}
    asked &= {layer_of(name) for name, module in model.modules.items() if module.parts}
    if not any(map(_is_norm, model.tensors.keys() & base.tensors.keys())):
        if not layers:
            return False
        asked.update(list(layers)[:2])  # no norm is left to show a rotation of the whole model
    try:
        return all(
            layer in layers
            and not any(_is_rescaled(model, base, n) for n in _spread(layers[layer]))
            for layer in asked
        )
    except CheckpointError:
        return False


def _is_norm(name: str) -> bool:
    return name.endswith("norm.weight")


def _spread(names: list[str]) -> list[str]:
    """The first of each kind, which spares most of a layer's experts."""
    return [members[0] for members in wording.module_families(names).values()][:_SAMPLED_MODULES]


def _is_rescaled(model: Model, base: Model, name: str) -> bool:
    weights = model.modules[name].weight(), base.modules[name].weight()
    rows = slice(0, min(_SAMPLED_ROWS, weights[0].spec.shape[0]))
    ours, theirs = (weight.values(rows).astype(np.float64) for weight in weights)
    return _has_scaled_columns(ours, theirs) or _has_scaled_columns(ours.T, theirs.T)


def _has_scaled_columns(ours: Array, theirs: Array) -> bool:
    """Whether each column's best factor is further from 1 than rounding would put it."""
    energy = np.square(theirs).sum(axis=0)
    if not (live := energy > 0).any():
        return False
    ours, theirs, energy = ours[:, live], theirs[:, live], energy[live]
    with np.errstate(all="ignore"):
        factors = (ours * theirs).sum(axis=0) / energy
        noise = np.sqrt(np.square(ours - factors * theirs).mean() / energy)
        drift = np.abs(factors - 1)
        are_most_near = np.median(drift) <= 0.02 + 2 * np.median(noise)
        return not (are_most_near and np.mean(drift > 0.05 + 8 * noise) < 0.005)
