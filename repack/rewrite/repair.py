"""Mends a source's labels in memory, so that it is read as its producer meant it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from repack import limits, wording
from repack.checkpoint.checkpoint import CONFIG, Checkpoint
from repack.checkpoint.json_file import Json, dump_json, read_file, read_json
from repack.checkpoint.store import MemoryStore
from repack.errors import CheckpointError, FixRefusedError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.formats.methods.method import KEY
from repack.model import needs
from repack.model.model import Model, read_model
from repack.model.names import stem_of
from repack.rewrite.planner.steps import Step
from repack.rewrite.recipe import RECIPE, config_from_recipe
from repack.validate.finding import Finding

MOST_ROUNDS = 4


@dataclass
class Repaired:
    model: Model
    findings: tuple[Finding, ...]
    """What the rules say of the mended labels."""

    original_labels: Json
    """The quantization config before any repair."""

    steps: list[Step] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    """The side files that were edited or brought in."""


def repair(
    model: Model,
    findings: tuple[Finding, ...],
    base: Model | None,
    recheck: Callable[[Model], tuple[Finding, ...]],
) -> Repaired:
    """Apply the findings' repairs of files and tensor lists. `recheck` judges a new reading."""
    state = Repaired(model, findings, model.method.raw)
    applied: list[needs.Need] = []
    for _ in range(MOST_ROUNDS):
        config = state.model.checkpoint.config
        for need in _needs_of(state.findings):
            if need not in applied:
                applied.append(need)
                _mend_file(state, need, base)
        checkpoint = _with_files(model.checkpoint, state.files)
        if checkpoint.config == config:
            break
        state.model = read_model(checkpoint)
        state.findings = recheck(state.model)
    _mend_tensors(state, base)
    return state


def _needs_of(findings: Iterable[Finding]) -> Iterator[needs.Need]:
    return (need for finding in findings for need in finding.needs)


def _mend_file(state: Repaired, need: needs.Need, base: Model | None) -> None:
    checkpoint = _with_files(state.model.checkpoint, state.files)
    match need:
        case needs.EditJson(file, path, value, delete):
            exists = file in checkpoint.store.files
            document = read_json(checkpoint.store, file, limits.INDEX_BYTES) if exists else {}
            state.files[file] = dump_json(_edited(document, need))
            change = f"Remove {'.'.join(path)}" if delete else f"Set {'.'.join(path)}"
            shown = "" if delete or len(json.dumps(value)) > 60 else f" to {json.dumps(value)}"
            state.steps.append(Step("repair", f"{change}{shown} in {file}"))
        case needs.CopyFile(name) if base:
            state.files[name] = read_file(base.checkpoint.store, name, limits.INDEX_BYTES)
            state.steps.append(Step("repair", f"Copy {name} from the base model"))
        case needs.RecoverConfig():
            origin, labels = _recover_labels(checkpoint, base)
            state.files[CONFIG] = dump_json(checkpoint.config | {KEY: labels})
            state.steps.append(Step("repair", f"Rebuild {KEY} from {origin}"))


def _with_files(checkpoint: Checkpoint, files: dict[str, bytes]) -> Checkpoint:
    if not files:
        return checkpoint
    store = MemoryStore(checkpoint.store.label, dict(files), behind=checkpoint.store)
    config = read_json(store, CONFIG) if CONFIG in files else checkpoint.config
    unreadable = {name: why for name, why in checkpoint.unreadable.items() if name not in files}
    return replace(checkpoint, store=store, config=config, unreadable=unreadable)


def _edited(document: Json, edit: needs.EditJson) -> Json:
    holder = document
    for key in edit.path[:-1]:
        if not isinstance(holder.get(key), dict):
            holder[key] = {}
        holder = holder[key]
    if edit.delete:
        holder.pop(edit.path[-1], None)
    else:
        holder[edit.path[-1]] = edit.value
    return document


def _recover_labels(checkpoint: Checkpoint, base: Model | None) -> tuple[str, Json]:
    store = checkpoint.store
    try:
        for name in SIDE_CONFIGS:
            if name in store.files:
                return name, read_json(store, name)
        if RECIPE in store.files:
            return RECIPE, config_from_recipe(store)
    except CheckpointError as error:
        raise FixRefusedError(f"{KEY} cannot be rebuilt from {error}.") from None
    if base and base.method.raw:
        return "the base model", base.method.raw
    raise FixRefusedError(
        f"{KEY} is lost, and the tensors do not show all of it. It can be rebuilt from {RECIPE}, "
        "a side config, or --base with a model that was quantized the same way."
    )


def _mend_tensors(state: Repaired, base: Model | None) -> None:
    model = state.model
    wanted = list(_needs_of(state.findings))
    dropped = {
        name for need in wanted if isinstance(need, needs.DropTensors) for name in need.names
    }
    copied = [name for need in wanted if isinstance(need, needs.CopyTensors) for name in need.names]
    if not (dropped or copied):
        return
    tensors = {
        name: tensor
        for name, tensor in model.checkpoint.tensors.items()
        if name not in dropped and model.renamed.get(name) not in dropped
    }
    if base:
        by_stem = {stem_of(name): t for name, t in base.checkpoint.tensors.items()}
        tensors |= {name: by_stem[stem_of(name)] for name in copied}
    for names, text in ((sorted(dropped), "Leave out {}"), (copied, "Copy {} from the base model")):
        if names:
            state.steps.append(Step("repair", text.format(wording.places(names))))
    state.model = read_model(replace(model.checkpoint, tensors=tensors))
