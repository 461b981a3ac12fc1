"""What a quantized model should have kept from its base."""

from collections.abc import Iterable

import msgspec

from repack import wording
from repack.model.model import Model
from repack.model.names import stem_of
from repack.model.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
)

_TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json")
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
