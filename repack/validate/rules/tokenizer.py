"""The tokenizer, the chat template, the end tokens and the processor files."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.features import SERVES_TEXT_ALONE
from repack.engines.problem import (
    EVERY_READER,
    NOT_KNOWN,
    OTHER_LOADERS,
    REFUSED,
    SUSPICIOUS,
    WRONG_NUMBERS,
    Problem,
)
from repack.engines.readers.tables import registry_of
from repack.model.config_classes import KNOWN_NAMES
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.needs import EditJson
from repack.model.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from repack.validate.base_model import lost_side_files, matching_base
from repack.validate.edits import edit_text_settings
from repack.validate.subject import Subject, header_rule

COPY = "Copy the files from the base model. With `--base`, `fix` does that."
END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|eot|>")


@header_rule(
    "warning",
    remedy=COPY,
    symptoms=(r"Can't load tokenizer for", r"Couldn't instantiate the backend tokenizer"),
)
def tokenizer_missing(subject: Subject) -> Iterator[Problem]:
    """The checkpoint has no tokenizer, so it can be served only with `--tokenizer`.

    repack has not seen that other tokenizer, so the verdict is `incomplete` at best. So it is
    without tokenizer_config.json, as transformers then rebuilds the tokenizer by the model's type.
    """
    model = subject.model
    is_reported = subject.base is not None and subject.base.side_files.has_vocabulary
    if model.config and not model.side_files.has_vocabulary and not is_reported:
        message = f"There is no {TOKENIZER} or tokenizer.model, so the engine needs --tokenizer."
        yield Problem(NOT_KNOWN, message)
    elif model.side_files.tokenizer and not model.side_files.json(TOKENIZER_CONFIG):
        message = (
            f"No {TOKENIZER_CONFIG} says which class reads {TOKENIZER}, and with which tokens."
        )
        if TOKENIZER_CONFIG not in (
            *model.side_files.damage,
            *lost_side_files(model, subject.base),
        ):
            yield Problem(NOT_KNOWN, message)


@header_rule(
    "warning", remedy="Set them to null.", symptoms=(r"Mismatch in `?image`? token count",)
)
def tokenizer_truncates(subject: Subject) -> Iterator[Problem]:
    """tokenizer.json has truncation or fixed padding switched on.

    Quantizers save the limits that they set for calibration. Whatever reads the file directly then
    cuts long prompts, images and audio short.
    """
    tokenizer = subject.model.side_files.tokenizer
    architecture = subject.model.architecture
    if tokenizer is None or (architecture and not architecture.generates):
        return
    faults = {}
    if tokenizer.truncation:
        faults["truncation"] = (
            f"truncation to {tokenizer.truncation.get('max_length')!r:.20} tokens"
        )
    if tokenizer.padding and isinstance(tokenizer.padding.get("strategy"), dict):
        faults["padding"] = "padding to a fixed length"
    if faults:
        yield Problem(
            WRONG_NUMBERS,
            f"{TOKENIZER} applies {wording.listing(faults.values())} to every input.",
            needs=tuple(EditJson(TOKENIZER, (key,), None) for key in faults),
            readers=(OTHER_LOADERS,),
        )


@header_rule(
    remedy="Restore tokenizer_class from the base model.",
    symptoms=(r"Tokenizer class \w+ does not exist", r"'list' object has no attribute 'keys'"),
)
def tokenizer_class(subject: Subject) -> Iterator[Problem]:
    """tokenizer_config.json is not for the version of transformers that the target runs on.

    Version 5 saves the class `TokenizersBackend`, and `extra_special_tokens` as a list. Version 4,
    which vLLM used up to 0.18, takes neither. GPTQModel wrote class names that no version has.
    """
    side, target = subject.model.side_files, subject.target
    stated, version = side.json(TOKENIZER_CONFIG), registry_of(target.release).transformers
    name = stated.get("tokenizer_class")
    if isinstance(name, str) and not _is_class(name, version):
        if "auto_map" not in stated:
            yield _unknown_class(name, version, has_file=side.tokenizer is not None)
        elif not target.trust_remote_code and (version < 5 or side.tokenizer is None):
            message = f"Only the checkpoint's own code has the tokenizer_class {name:.80}."
            yield Problem(REFUSED, message, code="remote-code")
    code = stated.get("auto_map")
    code = code.get("AutoTokenizer") if isinstance(code, dict) else code
    if isinstance(code, list) and (len(code) < 2 or not any(isinstance(c, str) for c in code)):
        message = f"{TOKENIZER_CONFIG}: auto_map must name a slow class and a fast one, or null."
        yield Problem(REFUSED, message, code="invalid-side-file")
    if version < 5 and isinstance(extra := stated.get("extra_special_tokens"), list):
        yield Problem(
            REFUSED,
            f"{TOKENIZER_CONFIG} has extra_special_tokens as a list, on which the transformers 4 "
            f"of {target.release} stops.",
            needs=(
                EditJson(TOKENIZER_CONFIG, ("extra_special_tokens",), delete=True),
                EditJson(TOKENIZER_CONFIG, ("additional_special_tokens",), extra),
            ),
        )


def _is_class(name: str, version: int) -> bool:
    known = KNOWN_NAMES[str(version)].tokenizers
    is_alias = version >= 5 and name.endswith("TokenizerFast") and name[: -len("Fast")] in known
    return name in known or is_alias


def _unknown_class(name: str, version: int, *, has_file: bool) -> Problem:
    """Version 5 falls back on tokenizer.json, whatever the class."""
    meant = "PreTrainedTokenizerFast" if "Backend" in name else name.removesuffix("Fast")
    is_settled = has_file and _is_class(meant, version)
    return Problem(
        REFUSED,
        f"{TOKENIZER_CONFIG} has the tokenizer_class {name:.80}, which transformers {version} "
        "does not have.",
        needs=(EditJson(TOKENIZER_CONFIG, ("tokenizer_class",), meant),) if is_settled else (),
        readers=(OTHER_LOADERS,) if version >= 5 and has_file else EVERY_READER,
    )


@header_rule(
    remedy="Use the tokenizer of the base model.",
    symptoms=(r"Token id \d+ is out of vocabulary", r"srcIndex < srcSelectDimSize"),
    needs_geometry=True,
)
def tokenizer_too_large(subject: Subject) -> Iterator[Problem]:
    """The tokenizer has ids for which the embedding has no row.

    If ordinary tokens are among them, it belongs to another model: an error. An added token that
    the chat template or the end of text uses is a warning.
    """
    model = subject.model
    side, tokenizer = model.side_files, model.side_files.tokenizer
    if tokenizer is None or model.architecture is None:
        return
    vocab = model.architecture.size("vocab_size")
    if (last := tokenizer.last_id or 0) >= vocab > 0:
        yield Problem(REFUSED, f"{TOKENIZER} has ids up to {last:,}, and vocab_size is {vocab:,}.")
        return
    used = f"{side.chat_template} {side.end_token}"
    beyond = [t.content for t in tokenizer.added_tokens if t.id >= vocab and t.content in used]
    if beyond:
        yield Problem(
            SUSPICIOUS,
            f"{TOKENIZER} adds {wording.listing(beyond)} beyond the vocab_size of {vocab:,}.",
        )


@header_rule("warning", remedy=f"List every end token under eos_token_id in {GENERATION_CONFIG}.")
def end_tokens(subject: Subject) -> Iterator[Problem]:
    """The configs stop on other tokens than the tokenizer or the chat template ends with.

    Generation may then run on to the length limit. Which file is right depends on how the model
    was trained, so `fix` changes nothing, unless `--base` names a model that stops there.
    """
    model = subject.model
    side, stops = model.side_files, _stop_ids(model)
    if not stops or (model.architecture and not model.architecture.generates):
        return
    stated = (
        f"The eos_token_id of {CONFIG} and {GENERATION_CONFIG} is {wording.listing(sorted(stops))}"
    )
    end = side.token_id(side.end_token) if side.end_token else None
    if end is not None and end not in stops:
        yield Problem(
            SUSPICIOUS,
            f"{stated}, but the tokenizer's eos_token {side.end_token!r:.40} is {end}.",
            needs=_stopping_as_the_base(subject, end),
        )
        return
    used = (token for token in END_OF_TURN if token in (side.chat_template or ""))
    turns = {token: found for token in used if (found := side.token_id(token)) is not None}
    if turns and stops.isdisjoint(turns.values()):
        token, number = next(iter(turns.items()))
        yield Problem(
            SUSPICIOUS,
            f"{stated}, but the chat template ends a turn with {token}, which is {number}.",
            needs=_stopping_as_the_base(subject, number),
        )


def _stopping_as_the_base(subject: Subject, end: int) -> tuple[EditJson, ...]:
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None or end not in _stop_ids(base):
        return ()
    key = "eos_token_id"
    edits: list[EditJson] = []
    if (stated := text_config(base.config).get(key)) is not None:
        edits += edit_text_settings(model, {key: stated})
    stated = base.side_files.json(GENERATION_CONFIG).get(key, stated)
    if stated is not None and model.side_files.json(GENERATION_CONFIG):
        edits.append(EditJson(GENERATION_CONFIG, (key,), stated))
    return tuple(edits)


def _stop_ids(model: Model) -> set[int]:
    holders = model.config, text_config(model.config), model.side_files.json(GENERATION_CONFIG)
    stated = (holder.get("eos_token_id") for holder in holders)
    ids = (n for value in stated for n in (value if isinstance(value, list) else [value]))
    return {number for number in ids if type(number) is int}


@header_rule(
    "warning",
    remedy=COPY,
    symptoms=(r"Can't load (image processor|feature extractor)", r"preprocessor_config\.json"),
)
def processor_missing(subject: Subject) -> Iterator[Problem]:
    """A vision-language model has no preprocessor_config.json or processor_config.json.

    Quantizers save the model and the tokenizer, and leave the processor behind. vLLM then starts
    only with `--language-model-only`: text works, and images do not.
    """
    model = subject.model
    if model.lacks_processor and {*lost_side_files(model, subject.base)}.isdisjoint(
        PROCESSOR_CONFIGS
    ):
        message = f"The config has a vision_config, but there is no {PROCESSOR_CONFIGS[0]}."
        if subject.target.release.has(SERVES_TEXT_ALONE):
            yield Problem(SUSPICIOUS, f"{message} The serve line turns images off.")
        else:
            yield Problem(NOT_KNOWN, f"{message} It starts only if images are turned off.")
