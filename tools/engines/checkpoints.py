"""Checkpoints that have every tensor and no values, for an engine that reads only headers."""

from copy import deepcopy
from pathlib import Path

from repack.checkpoint.checkpoint import CONFIG, read_checkpoint
from repack.checkpoint.json_file import Json, dump_json
from repack.checkpoint.store import MemoryStore
from repack.checkpoint.writer import Entry, create_shards
from repack.engines.layers import NOT_LINEAR
from repack.formats.methods.detect import METHODS
from repack.formats.methods.method import FUSED_NAMES
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import DENSE, Encoding, WeightSpec
from repack.model.identify import identify
from repack.model.model import Model, read_model
from repack.model.names import StoredNames
from repack.model.slots import BlockKind, Slot
from tools.engines.schemes import Choice

_FLOATS = (*NOT_LINEAR, "wk", "weights_proj")  # the last two belong to an indexer


def read_config(config: Json) -> Model:
    store = MemoryStore(CONFIG, {CONFIG: dump_json(config)})
    return read_model(read_checkpoint(store, config_only=True))


def quantized(
    config: Json,
    choice: Choice,
    first_layer: Encoding | None = None,
    *,
    only: BlockKind | None = None,
    without: BlockKind | None = None,
    also: str | None = None,
    by_every_name: bool = False,
) -> Json:
    """The config, with the linear modules of its text model in one scheme, or in two.

    `also` is a role that usually stays floats. Producers list a module by its stored name, and
    `fix` by every name that it has.
    """
    method, encoding = choice
    if encoding == DENSE:
        return config

    def encoding_of(slot: Slot) -> Encoding:
        if slot.role == also and slot.blueprint.spec.kind in ("Linear", "Head"):
            return encoding
        is_linear = slot.blueprint.module_class == "Linear" and slot.role not in _FLOATS
        kind = slot.blueprint.block_kind
        if not is_linear or only not in (None, kind) or kind == without:
            return DENSE
        return first_layer if first_layer and slot.layer == 0 else encoding

    linears = {
        listed: encoding_of(slot)
        for name, slot in identify(config, StoredNames()).matrices.items()
        if slot.role != "embedding"
        for listed in (name, *(slot.other_names(name) if by_every_name else ()))
    }
    return config | {"quantization_config": METHODS[method].describe(linears, None)}


def without_fused_targets(config: Json) -> Json:
    """As producers write it: they know nothing of the layers that engines fuse."""
    config = deepcopy(config)
    stored, fused = identify(config, StoredNames()).matrices, tuple(FUSED_NAMES.values())
    for group in config["quantization_config"]["config_groups"].values():
        group["targets"] = [t for t in group["targets"] if t in stored or not t.endswith(fused)]
    return config


def write_headers(config: Json, folder: Path) -> Path:
    """Every tensor that `config` declares, in a sparse file. A folder that is there is kept."""
    if folder.exists():
        return folder
    architecture, model = identify(config, StoredNames()), read_config(config)
    entries = {n: Entry("BF16", s.blueprint.shape or ()) for n, s in architecture.vectors.items()}
    for name, slot in architecture.matrices.items():
        if slot.role == "head" and architecture.tied:
            continue
        encoding = model.method.encoding_of(
            model.naming.spellings(name), slot.blueprint.module_class
        )
        scale_dtype = "F32" if model.method.name == "fp8" and encoding.weights else "BF16"
        scale_dtype = getattr(FORMATS[encoding.format], "scale_dtype", scale_dtype)
        shape = slot.blueprint.stored_shape(() if encoding.weights else ("weight",))
        layout = full_layout(WeightSpec(shape, encoding, scale_dtype))
        entries |= {f"{name}.{end}": Entry(p.dtype, p.shape or ()) for end, p in layout.items()}
    folder.mkdir(parents=True)
    create_shards(folder, [entries])
    (folder / CONFIG).write_bytes(dump_json(config))
    return folder
