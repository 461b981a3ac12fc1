"""Works out which tensors a checkpoint should have, and under which of their names."""

import json
import re

from msgspec.structs import replace

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.model import meta_device
from repack.model.architecture import Architecture
from repack.model.catalog import ModelClass, UnlistedError
from repack.model.classes import find_model_class, generates
from repack.model.fused_on_disk import as_stored
from repack.model.inventory import Inventory
from repack.model.names import Naming, StoredNames
from repack.model.settings import Settings, UntracedError

MOST_DRAFT_LAYERS = 8
_TIE = "tie_word_embeddings"
_ONE_EXPERT = re.compile(r"experts\\*\.[\d\[(]")


def text_config(config: Json) -> Json:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def identify(config: Json, names: StoredNames) -> Architecture:
    """Raises UnsupportedError for an unknown class, and CheckpointError for a malformed config."""
    try:
        return _build(*find_model_class(config), names)
    except (UnlistedError, UntracedError) as error:
        if (built := meta_device.build(config)) is None:
            unknown = error if isinstance(error, UnlistedError) else _unusual(config)
            raise UnsupportedError(str(unknown)) from None
    try:
        return _build(*find_model_class(config, built.settings), names)
    except (UnlistedError, UntracedError):
        return _build(*built.as_recorded(), names)


def _unusual(config: Json) -> str:
    return f"this config of {config.get('model_type')!r:.60}, which transformers cannot build"


def _build(model_class: ModelClass, settings: Settings, stored: StoredNames) -> Architecture:
    config, model_class = settings.raw, as_stored(model_class, settings, stored)
    if not generates(config):
        model_class = _without_own_head(model_class)
    prefix = _text_prefix(model_class, stored)
    is_bare = not prefix and _is_usually_prefixed(model_class) and generates(config)
    inventory = Inventory(model_class, settings, stored, "model." if is_bare else prefix, is_bare)
    is_uniform = not stored and not _ONE_EXPERT.search(json.dumps(config))
    inventory.take_stock(
        _draft_prefixes(settings, inventory.text_prefix, stored), may_abridge=is_uniform
    )
    naming = _naming(inventory)
    is_tied = _is_tied(settings, has_head=naming.head in stored)
    return Architecture(inventory, naming, is_tied, generates(config))


def _without_own_head(model_class: ModelClass) -> ModelClass:
    """Some heads have more than a matrix, all of which an embedding model goes without."""
    roots = tuple(prefix.partition(".")[0] for prefix in model_class.text_prefixes if prefix)
    groups = [
        group
        for group in model_class.groups
        if model_class.sub_types
        or any(f[0].kind == "Head" or f[0].name.startswith(roots) for f in group.forms)
    ]
    return replace(model_class, groups=groups)


def _text_prefix(model_class: ModelClass, stored: StoredNames) -> str:
    """The first of the class's prefixes for the text model under which it has an embedding."""
    prefixes = model_class.text_prefixes or [""]
    specs = (spec for group in model_class.groups for form in group.forms for spec in form)
    embeddings = (spec for spec in specs if spec.kind == "Embedding" and spec.fate != "refused")
    found = {"".join(s.name.rpartition(".")[:2]) for s in embeddings if s.name in stored}
    return next((prefix for prefix in prefixes if prefix in found), prefixes[0])


def _is_usually_prefixed(model_class: ModelClass) -> bool:
    """GPT-2's and DeepSeek V4's own checkpoints go without a prefix. Those like Llama's do not."""
    return {"model.embed_tokens", "lm_head"} <= {group.name for group in model_class.groups}


def _draft_prefixes(settings: Settings, text: str, stored: StoredNames) -> list[str]:
    """Vendors store layers for multi-token prediction after the last real one, or under `mtp`."""
    layers = settings.text.get("num_hidden_layers")
    has_count = bool(settings.text.get("num_nextn_predict_layers")) and type(layers) is int
    prefixes = []
    for number in range(MOST_DRAFT_LAYERS if stored else 0):
        places = [f"mtp.layers.{number}.", f"model.mtp.layers.{number}.", f"mtp.{number}."]
        prefixes += [f"{text}layers.{layers + number}.", *places] if has_count else places
    return prefixes


def _naming(inventory: Inventory) -> Naming:
    ends = {
        slot.role: name for name, slot in reversed(inventory.matrices.items()) if not slot.indices
    }
    embedding = ends.get("embedding", f"{inventory.text_prefix}embed_tokens")
    prefixes = (*inventory.model_class.text_prefixes, *inventory.engine_prefixes)
    text = "".join(embedding.rpartition(".")[:2])
    return Naming(
        text,
        ends.get("head", "lm_head"),
        embedding,
        multimodal="text_config" in inventory.model_class.sub_types,
        other_prefixes=tuple(each for each in dict.fromkeys(prefixes) if each not in ("", text)),
    )


def _is_tied(settings: Settings, *, has_head: bool) -> bool:
    """A wrapper's setting wins. Where it is only a default, loaders yield to a stored head."""
    is_tied = bool(settings.get(_TIE, settings.text.get(_TIE)))
    is_assumed = settings.text is not settings and _TIE not in settings.raw
    return is_tied and not (is_assumed and has_head)
