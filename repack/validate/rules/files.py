"""Files that are absent or damaged, and an index that does not match them."""

import codecs
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PureWindowsPath

from repack import wording
from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.manifest import CONFIG, INDEX
from repack.engines.problem import OTHER_LOADERS, REFUSED, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.errors import CheckpointError
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.model.needs import Resave
from repack.model.side_files import GENERATION_CONFIG, JSON_FILES, TOKENIZER
from repack.validate.modules import is_placed, phantom_tensors
from repack.validate.subject import Subject, config_rule, header_rule
from repack.wording import and_more

DOWNLOAD = "Download or copy it again."
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@config_rule(
    remedy=DOWNLOAD,
    symptoms=(
        r"HeaderTooLarge|HeaderTooSmall|MetadataIncompleteBuffer|InvalidHeaderDeserialization",
        r"Error while deserializing header",
        r"is not a valid JSON file",
    ),
)
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A weight file, the index, the config or a tokenizer file cannot be parsed.

    The usual causes are a download that stopped early, and a clone without Git LFS, which leaves
    a pointer of about 135 bytes in place of each large file.
    """
    checkpoint = subject.model.checkpoint
    by_cause: dict[str, list[str]] = defaultdict(list)
    damage = checkpoint.unreadable | subject.model.side_files.damage
    spare = set(subject.model.side_files.superseded)
    if subject.model.method.raw and subject.model.method.origin not in SIDE_CONFIGS:
        spare.update(SIDE_CONFIGS)
    for name, message in damage.items():
        if name in spare:
            yield Problem(
                REFUSED, f"{message}. The engine does not read it.", readers=(OTHER_LOADERS,)
            )
            continue
        cause = message.removeprefix(f"{name}: ")
        by_cause["truncated" if cause.startswith("truncated") else cause].append(name)
    for first, *rest in by_cause.values():
        message = f"{damage[first]}." + (f" So is {wording.listing(rest)}." if rest else "")
        if first == INDEX and not rest and checkpoint.shards and not checkpoint.is_partial:
            yield Problem(
                REFUSED, message, needs=(Resave(),), remedy="Write the index anew from the shards."
            )
        elif first == GENERATION_CONFIG and not rest and "not a JSON object" not in message:
            yield Problem(SUSPICIOUS, f"{message} Engines do without it, and its end tokens.")
        elif first not in " ".join(subject.model.config_errors):
            yield Problem(REFUSED, message)


@config_rule(
    remedy="Save it as UTF-8 without a byte order mark.",
    symptoms=(r"Unexpected UTF-8 BOM", r"'utf-8' codec can't decode byte 0xf[fe] in position 0"),
)
def byte_order_mark(subject: Subject) -> Iterator[Problem]:
    """A JSON file starts with a byte order mark, as some Windows editors write.

    transformers, and so vLLM, refuses it as invalid JSON.
    """
    checkpoint = subject.model.checkpoint
    read = CONFIG, INDEX, TOKENIZER, *JSON_FILES, subject.model.method.origin
    names = [name for name in read if _is_marked(checkpoint, name)]
    if names:
        yield Problem(
            SUSPICIOUS if names == [GENERATION_CONFIG] else REFUSED,
            f"A byte order mark starts {wording.listing(names)}, and transformers cannot parse it.",
            needs=(Resave(),),
        )


def _is_marked(checkpoint: Checkpoint, name: str) -> bool:
    store = checkpoint.store
    try:
        return store.files.get(name, 0) > 3 and store.read(name, 0, 3).startswith(_MARKS)
    except CheckpointError:
        return False


@header_rule(
    remedy="Download or copy the whole folder again.",
    symptoms=(
        r"does not appear to have a file named config\.json",
        r"Cannot find any model weights",
    ),
)
def missing_file(subject: Subject) -> Iterator[Problem]:
    """The folder has weights but no config.json, or a config but no weights."""
    checkpoint = subject.model.checkpoint
    if subject.model.unknown_format and not checkpoint.config:
        return
    if CONFIG not in checkpoint.store.files:
        yield Problem(
            REFUSED,
            f"There is no {CONFIG}, so no loader can tell what model the weights belong to.",
        )
    has_files = checkpoint.unread_weight_files or checkpoint.index or checkpoint.is_partial
    if not checkpoint.tensors and not has_files:
        yield Problem(
            REFUSED,
            "The folder has no weights.",
            remedy=f"Download the weights. To check the config alone, name {CONFIG} itself.",
        )


@header_rule(
    remedy=DOWNLOAD,
    symptoms=(r"No such file or directory:? .*\.safetensors", r"[Ww]eight files?.*\bmissing\b"),
)
def missing_shard(subject: Subject) -> Iterator[Problem]:
    """A weight file that the index names is absent, and no other file has its tensors.

    Older engines skip it and serve the model with those weights uninitialised.
    """
    checkpoint = subject.model.checkpoint
    lost = [name for name in checkpoint.lost_shards if not _leaves_folder(name)]
    if lost and checkpoint.index:
        counts = Counter(checkpoint.index.values())
        tensors = wording.count(sum(counts[name] for name in lost), "tensor")
        yield Problem(
            REFUSED, f"{INDEX} places {tensors} in {wording.listing(lost)}, which the folder lacks."
        )
    elif lost:
        yield Problem(
            REFUSED, f"The numbers of the shards call for {wording.listing(lost)}, which is absent."
        )


@header_rule(remedy="Put the shards in the folder, and name them in the index from there.")
def index_leaves_folder(subject: Subject) -> Iterator[Problem]:
    """The index points to a file outside the checkpoint's folder.

    A copy or an upload of the folder would lack it, and a hostile index could make a loader open
    any file. repack does not follow it.
    """
    if outside := list(filter(_leaves_folder, subject.model.checkpoint.manifest.absent_shards)):
        yield Problem(REFUSED, f"{INDEX} points outside the folder, to {wording.listing(outside)}.")


def _leaves_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # it knows both kinds of separator
    return bool(path.anchor) or ".." in path.parts


@header_rule("warning", remedy="Write the index anew from the shards.")
def stale_index(subject: Subject) -> Iterator[Problem]:
    """The index does not describe the weight files, although no tensor is lost.

    It is an error if it names a file that is gone or leaves one out, as vLLM reads just the files
    that it names. Wrong entries for files that it does name are a warning.
    """
    checkpoint = subject.model.checkpoint
    index, tensors = checkpoint.index, checkpoint.tensors
    if not index or checkpoint.index_is_exact or checkpoint.is_partial:
        return
    absent = checkpoint.manifest.absent_shards
    if any(map(_leaves_folder, absent)):
        return
    unlisted = sorted(checkpoint.shards.keys() - set(index.values()))
    if absent or unlisted:
        faults = [f"names {wording.listing(absent)}, which the folder lacks"] if absent else []
        if unlisted:
            faults.append(f"leaves out {wording.listing(unlisted)}")
        message = f"{INDEX} {', and '.join(faults)}. Every tensor that it lists is there."
        yield Problem(REFUSED, message, needs=(Resave(),))
        return
    wrong = [n for file, shard in checkpoint.shards.items() for n in shard if index.get(n) != file]
    if wrong and not _has_duplicates(checkpoint) and not subject.model.renamed:
        yield Problem(
            SUSPICIOUS,
            f"{INDEX} does not give the right file for {wording.count(len(wrong), 'tensor')}, "
            f"such as {wrong[0]} in {tensors[wrong[0]].file.name}.",
            wrong,
            (Resave(),),
        )
    elif needless := [n for n in phantom_tensors(subject.model) if is_placed(subject.model, n)]:
        yield Problem(
            SUSPICIOUS,
            f"{INDEX} lists {needless[0]}{and_more(needless)}, which is neither stored nor needed.",
            needless,
            (Resave(),),
        )


def _has_duplicates(checkpoint: Checkpoint) -> bool:
    return sum(map(len, checkpoint.shards.values())) > len(checkpoint.tensors) > 0


@header_rule(remedy="Delete the files that are left over from an earlier save.")
def duplicate_tensor(subject: Subject) -> Iterator[Problem]:
    """Two weight files hold a tensor of the same name, so the order of loading decides.

    It happens when a model is saved over another with a different number of shards.
    """
    checkpoint = subject.model.checkpoint
    if _has_duplicates(checkpoint):
        counts = Counter(name for shard in checkpoint.shards.values() for name in shard)
        names = [name for name, count in counts.items() if count > 1]
        files = [file for file, shard in checkpoint.shards.items() if names[0] in shard]
        yield Problem(
            WRONG_NUMBERS,
            f"{names[0]} is in {wording.listing(files)}. In all, "
            f"{wording.count(len(names), 'tensor')} may be loaded from either of two files.",
            names,
        )
