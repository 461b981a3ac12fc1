"""Folders from which a loader would take other weight files than the model's."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.header import has_header
from repack.checkpoint.manifest import INDEX, MISTRAL_CONFIG, SINGLE_FILE, is_hidden
from repack.engines.features import (
    FOLLOWS_INDEX_ANYWHERE,
    LOOKS_FOR_A_STORED_HEAD,
    PREFERS_CONSOLIDATED,
)
from repack.engines.methods import handling_of
from repack.engines.problem import ENGINE, NOT_KNOWN, REFUSED, TRANSFORMERS, WRONG_NUMBERS, Problem
from repack.model.needs import Resave
from repack.validate.subject import Subject, header_rule


@header_rule(
    remedy="Move it out of the folder.",
    symptoms=(r"no module or parameter named '(base_model|tok_embeddings)'",),
)
def stray_weight_file(subject: Subject) -> Iterator[Problem]:
    """vLLM would open a weight file that is no part of the model.

    Without an index it loads every safetensors file, an adapter's too. A `consolidated*`
    file at any depth makes it load Mistral's layout instead. For GPTQ, AWQ and tied embeddings it
    also parses the header of every file, even of the `._` files that macOS leaves.
    """
    checkpoint = subject.model.checkpoint
    manifest = checkpoint.manifest
    if not checkpoint.shards or checkpoint.shards.keys() <= set(manifest.consolidated):
        return
    others = [n for n in manifest.top_safetensors if n not in manifest.shards]
    others = [n for n in others if n not in checkpoint.shards and n not in checkpoint.unreadable]
    if manifest.consolidated and subject.target.release.has(PREFERS_CONSOLIDATED):
        yield _mistral_copy(subject)
    elif not manifest.indexed and (loaded := [name for name in others if not is_hidden(name)]):
        yield _refusal(
            f"There is no {INDEX}, so the engine loads {wording.listing(loaded)} with the model, "
            "and stops at the first tensor that it has no place for."
        )
    parsed = others if _parses_every_header(subject) else []
    if junk := [name for name in parsed if not has_header(checkpoint.store, name)]:
        yield _refusal(
            f"The engine parses the header of every safetensors file, and {wording.listing(junk)} "
            "has none. It stops with a MemoryError or a JSON error."
        )


def _refusal(message: str) -> Problem:
    return Problem(REFUSED, message, needs=(Resave(),), readers=(ENGINE,))


def _mistral_copy(subject: Subject) -> Problem:
    model = subject.model
    manifest = model.checkpoint.manifest
    if not manifest.engine_weights:
        return _refusal(
            f"{manifest.consolidated[0]} makes the engine look for Mistral's layout at the top of "
            'the folder, and it stops with "Cannot find any model weights".'
        )
    params = model.side_files.json(MISTRAL_CONFIG)
    is_unquantized = model.method.raw and not any(key.startswith("quantization") for key in params)
    return Problem(
        WRONG_NUMBERS if is_unquantized else NOT_KNOWN,
        "The engine loads "
        f"{wording.listing(manifest.engine_weights)}{' by params.json' if params else ''}"
        f", and not {wording.listing(model.checkpoint.shards, most=2)}, which repack checked.",
        needs=(Resave(),),
        readers=(ENGINE,),
        remedy="Move it out of the folder, or serve with --load-format hf --config-format hf.",
    )


def _parses_every_header(subject: Subject) -> bool:
    """It does so in a folder. For a Hub id it asks the Hub about the model's own files."""
    model = subject.model
    if model.checkpoint.store.commit:
        return False
    stated = model.config.get("tie_word_embeddings")
    is_tied = model.architecture.tied if stated is None and model.architecture else stated
    looks_for_head = bool(is_tied) and subject.target.release.has(LOOKS_FOR_A_STORED_HEAD)
    return looks_for_head or model.method.skips_float_modules or model.dtype is None


@header_rule(
    "warning",
    remedy=f"Keep one set of weights at the top, as {SINGLE_FILE} or as shards with an index.",
    symptoms=(r"no file named .*model\.safetensors",),
)
def weight_file_names(subject: Subject) -> Iterator[Problem]:
    """A loader would not find the model's weight files.

    transformers looks for model.safetensors, and then for an index. AutoGPTQ names its file
    otherwise. vLLM follows an index into a subfolder from 0.35.0 on, but not when it looks for the
    modules that GPTQ quantized.
    """
    checkpoint = subject.model.checkpoint
    manifest = checkpoint.manifest
    if not checkpoint.shards or checkpoint.is_partial:
        return
    yield from _out_of_sight(subject)
    if subject.model.unknown_format or INDEX in checkpoint.unreadable:
        return
    if not manifest.transformers_weights:
        yield Problem(
            REFUSED,
            f"transformers looks for {SINGLE_FILE} or {INDEX}, and will not find "
            f"{wording.listing(checkpoint.shards)}.",
            needs=(Resave(),),
            readers=(TRANSFORMERS,),
        )
    elif SINGLE_FILE in checkpoint.unread_weight_files:
        yield Problem(
            REFUSED,
            f"transformers loads {SINGLE_FILE}, while the engine and repack follow {INDEX}.",
            readers=(TRANSFORMERS,),
        )


def _out_of_sight(subject: Subject) -> Iterator[Problem]:
    """Shards that the index names, and that a search of the folder's top does not find."""
    checkpoint, release = subject.model.checkpoint, subject.target.release
    top = set(checkpoint.manifest.top_safetensors)
    unseen = [name for name in checkpoint.shards if name not in top]
    if not release.has(FOLLOWS_INDEX_ANYWHERE):
        if skipped := [name for name in checkpoint.shards if name in unseen or is_hidden(name)]:
            yield _refusal(
                f"{release} loads only the visible safetensors files at the top of the folder, "
                f"and so not {wording.listing(skipped)}."
            )
    elif _searches_top_files(subject):
        packed = {
            f for f, shard in checkpoint.shards.items() if any(".qweight" in t for t in shard)
        }
        if (missed := sorted(packed - top)) and packed & top:  # finding none, it takes all
            yield _refusal(
                "The engine looks for quantized modules only in the files at the top of the "
                f"folder, and builds those of {wording.listing(missed)} as floats."
            )


def _searches_top_files(subject: Subject) -> bool:
    method, is_folder = subject.model.method, subject.model.checkpoint.store.commit is None
    is_listed = method.raw.get(method.module_list_key)
    return is_folder and handling_of(method).searches_top_files_only and not is_listed
