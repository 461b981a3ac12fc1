"""What the quantizer lost or changed, judged against the model that `--base` names."""

from collections.abc import Iterator
from itertools import filterfalse

from repack import wording
from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.names import stem_of
from repack.model.needs import CopyFile, EditJson, Need
from repack.model.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from repack.validate.base_model import (
    base_mismatch,
    lost_side_files,
    matching_base,
    names_in_base,
    tokenizer_change,
)
from repack.validate.edits import edit_text_settings
from repack.validate.modules import comparable_kinds, readers_of
from repack.validate.restoring import needs_to_restore
from repack.validate.subject import Subject, config_rule, header_rule

_COMPUTING_KEYS = (
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "max_position_embeddings"),
    *("rms_norm_eps", "hidden_act", "hidden_activation", "sliding_window", "use_sliding_window"),
    *("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
    *("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)
_GENERATION_KEYS = ("eos_token_id", "temperature", "top_p", "top_k", "repetition_penalty")


@config_rule("warning", remedy="Name the model that was quantized.")
def wrong_base(subject: Subject) -> Iterator[Problem]:
    """The model named by `--base` cannot be the one that was quantized, so it is not compared.

    If its geometry is another, the check is incomplete. If only its weights are unrelated, the
    model may have been retrained, and can still pass.
    """
    if subject.base and (fault := base_mismatch(subject.model, subject.base)):
        yield Problem(NOT_KNOWN, f"{subject.base.label} is not this model's base: {fault}.")


@header_rule(
    "warning",
    remedy="Copy them from the base model.",
    symptoms=(r"must provide a chat template", r"chat_template is not set"),
)
def lost_file(subject: Subject) -> Iterator[Problem]:
    """The base has a tokenizer, chat template, generation config or processor that this lacks.

    A lost tokenizer or processor is an error, as vLLM does not start without it.
    """
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None:
        return
    lost = lost_side_files(model, base)
    needs: list[Need] = [CopyFile(name) for name in lost]
    template = base.side_files.json(TOKENIZER_CONFIG).get("chat_template")
    if template and model.side_files.chat_template is None and TOKENIZER_CONFIG not in lost:
        needs.append(EditJson(TOKENIZER_CONFIG, ("chat_template",), template))
        lost = [*lost, f"the chat_template in {TOKENIZER_CONFIG}"]
    if lost:
        no_processor = model.checkpoint.store.files.keys().isdisjoint(PROCESSOR_CONFIGS)
        is_fatal = base.side_files.has_vocabulary and not model.side_files.has_vocabulary
        is_fatal |= no_processor and PROCESSOR_CONFIGS[0] in lost and model.naming.multimodal
        yield Problem(
            REFUSED if is_fatal else SUSPICIOUS,
            f"The base model has {wording.listing(lost)}, and this one does not.",
            needs=tuple(needs),
        )


@header_rule(remedy=f"Copy {TOKENIZER} and its companions from the base model.")
def changed_tokenizer(subject: Subject) -> Iterator[Problem]:
    """The tokenizer cuts text otherwise than the base's, on whose tokens the model was trained.

    The headers show lost merges and renumbered tokens. The probe compares the tokens of a text, so
    it also finds a changed normalizer or pattern. Tokens that were added are no fault.
    """
    if change := tokenizer_change(subject.model, subject.base):
        yield Problem(WRONG_NUMBERS, f"{TOKENIZER} {change}.")


@header_rule(remedy="Copy them from the base model.")
def lost_tensor(subject: Subject) -> Iterator[Problem]:
    """The base has tensors that this model lacks, beyond those that its text layers need.

    Quantizers save only what transformers builds, and so drop multi-token prediction layers: a
    warning, as only speculative decoding uses them. Anything else is an error.
    """
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None or not comparable_kinds(model) or model.checkpoint.is_partial:
        return
    if model.config.get("model_type") != base.config.get("model_type"):
        return  # the text model of a multimodal one, on its own
    # What the architecture lists is `missing-module`'s to report.
    listed = model.architecture.vectors if model.architecture else {}
    theirs = _parameters(base)
    kept = names_in_base(model, base, [*model.modules, *model.tensors, *listed], theirs)
    # A layer with names that the base lacks was saved in another form, as experts may be.
    reshaped = {_layer(model, name) for name in _parameters(model) if name not in kept} - {None}
    lost = set(theirs).difference(kept.values())
    names = [
        name
        for name in theirs
        if name in lost and stem_of(name) != "lm_head" and _layer(base, name) not in reshaped
    ]
    if names:
        yield Problem(
            WRONG_NUMBERS,
            f"The base model has {wording.listing(wording.module_patterns(names))}, and this one "
            "does not.",
            names,
            needs_to_restore(model, base, names),
            readers=readers_of(base, names),
        )


@config_rule("warning", remedy="Restore the base model's values, unless the change was meant.")
def changed_setting(subject: Subject) -> Iterator[Problem]:
    """A setting that affects the outputs differs from the base model's.

    `fix` restores a value that was dropped. One that was changed may have been meant, so it stays.
    """
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None:
        return
    ours, theirs = _computing_settings(model), _computing_settings(base)
    if changed := [key for key in theirs if ours.get(key) != theirs[key]]:
        stated = text_config(base.config)
        dropped = {key: stated[key] for key in changed if key not in ours and stated.get(key)}
        if "rope_parameters" in text_config(model.config):
            dropped = {key: dropped[key] for key in dropped if not key.startswith("rope")}
        yield Problem(
            SUSPICIOUS,
            f"In config.json, {_differences(changed, ours, theirs)}.",
            needs=edit_text_settings(model, dropped),
        )
    if ours := model.side_files.json(GENERATION_CONFIG):
        theirs = base.side_files.json(GENERATION_CONFIG)
        changed = [
            key for key in _GENERATION_KEYS if theirs.get(key, ours.get(key)) != ours.get(key)
        ]
        if changed:
            yield Problem(
                SUSPICIOUS,
                f"In {GENERATION_CONFIG}, {_differences(changed, ours, theirs)}.",
                needs=tuple(
                    EditJson(GENERATION_CONFIG, (key,), theirs[key])
                    for key in changed
                    if key not in ours
                ),
            )


def _parameters(model: Model) -> list[str]:
    modules = [name for name, module in model.modules.items() if module.parts]
    vectors = (name for name in model.tensors if name.endswith(("weight", "bias")))
    return [*modules, *filterfalse(model.method.is_rotation_matrix, vectors)]


def _layer(model: Model, name: str) -> str | None:
    """The number of the text model's layer that has it."""
    layer = wording.layer_of(name)
    return layer.split(".")[-2] if layer and model.naming.is_text(name) else None


def _computing_settings(model: Model) -> Json:
    """The settings in the spelling of transformers 4."""
    settings = dict(text_config(model.config))
    rope = settings.get("rope_parameters") or settings.get("rope_scaling")
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope)  # Gemma 3 has settings for each kind of layer
    if isinstance(rope, dict):
        scaling = {"rope_type": rope.get("type")} | rope
        scaling.pop("type", None)
        for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
            settings[key] = scaling.pop(key)
        is_scaled = scaling["rope_type"] not in (None, "default", "mrope")
        settings["rope_scaling"] = scaling if is_scaled else None
    if settings.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    return {key: settings[key] for key in _COMPUTING_KEYS if settings.get(key) is not None}


def _differences(keys: list[str], ours: Json, theirs: Json) -> str:
    return wording.listing(
        f"{key} is {ours.get(key, 'absent')!s:.80} where the base has {theirs[key]!s:.80}"
        for key in keys
    )
