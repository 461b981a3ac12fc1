"""One architecture's entry in the table."""

import json
import re
from functools import reduce
from operator import getitem

from msgspec.structs import replace

from repack.model.catalog import RECORDED_CAPABILITIES, ModelClass
from repack.model.inventory import is_loaded, rank
from tools.architectures.forms import find_groups, other_spellings
from tools.architectures.formulas import trace_model
from tools.architectures.padding import find_padding
from tools.architectures.placement import (
    Observation,
    find_sharing,
    place_group,
    stored,
    with_tower_alignment,
)
from tools.architectures.samples import Sample, first_sample, variants, with_tying
from tools.architectures.tracer import sub_config_class
from tools.architectures.vendors import vendor_keys

_TURNED = {"Linear": "Conv1D", "Conv1D": "Linear"}
_PATH = re.compile(r"/\S*site-packages/")
_REFUSAL = re.compile(
    "are not supported for now|was supported in vLLM until|not found in the forward method"
    "|does not dispatch through the Transformers attention|is not compatible with vLLM"
)
"""Errors that hold for a whole class, whatever its config."""


class UntraceableError(Exception):
    """The formulas do not give the tensors that the real class has."""


def make_samples(cls, sub_types, class_name=None):
    tensors, refusals = trace_model(cls, sub_types)
    raw = {key: {"model_type": name} for key, name in sub_types.items()}
    raw["architectures"] = [class_name or cls.__name__]
    first = first_sample(cls, tensors, raw)
    if first.rounds is None or first.model is None:
        raise UntraceableError("its default config cannot be followed or built")
    samples = [first, *variants(first)]
    if first.settings.get("tie_word_embeddings") or first.settings.get(
        first.text_key("tie_word_embeddings")
    ):
        samples += [untied] if (untied := with_tying(first, False)).model else []
    saved = Sample(cls, tensors, first.as_saved())  # it states what the others leave to be derived
    for sample in [*samples, saved] if saved.rounds and saved.model else samples:
        if differences := sample.differences():
            raise UntraceableError(f"the formulas are wrong about {differences[0]}")
    return samples, refusals


def make_entry(engine, cls, sub_types, vendor_names=()):
    if cls.config_class.is_encoder_decoder:
        raise UntraceableError("it has an encoder")
    samples, refusals = make_samples(cls, sub_types, *vendor_names[:1])
    first = samples[0]
    found = [(g, seen) for g, seen in find_groups(samples) if seen or "xielu" not in str(g.scope)]
    config_class = cls.config_class
    defaults = {
        key: sub_config_class(config_class, key) for key in config_class.sub_configs_defaults or ()
    }
    entry = ModelClass(
        config_class.model_type,
        [*dict.fromkeys([cls.__name__, *vendor_names])],
        [group for group, _ in found],
        {key: each.model_type for key, each in defaults.items()} | sub_types,
        _text_prefixes(first.model, [group for group, _ in found]),
        refusals,
        ignored_tensors=sorted({each for s in samples for each in _ignored_tensors(s.model)}),
    )
    if error := _observe(engine, first, found).error:
        return replace(
            entry, failure=_PATH.sub("", error)[:200], is_refused=bool(_REFUSAL.search(error))
        )
    groups, observations = _place(engine, samples, found)
    whole = observations[id(first)].whole
    if "model.pooler.dense.weight" in whole["parameters"]:
        return replace(entry, failure="vLLM builds it as an encoder, with a pooler.")
    built = [sample for sample in samples if not observations[id(sample)].error]
    entry = replace(
        entry,
        groups=groups,
        text_prefixes=_text_prefixes(first.model, groups),
        is_native=whole["is_native"],
        has_own_config=whole["has_own_config"],
        sharing=find_sharing(engine, built, groups),
        gpu_refusals=_gpu_refusals(engine, first),
        ignored_keys=_ignored_keys(engine, first, groups),
        required_keys=_required_keys(engine, first, observations[id(first)].tensors),
        ties=_ties(engine, first),
        unexpected=_fates_of_unexpected(engine, first, groups),
    )
    padding = find_padding(engine, entry, samples)  # on stacks as transformers holds them
    groups = [_with_orientation(engine, built, group) for group in groups]
    groups = with_tower_alignment(engine, first, groups)
    return replace(entry, groups=groups, padding=padding)


def _observe(engine, sample, found):
    tensors = {}
    for group, seen in found:
        if any(each is sample for each, _ in seen):
            for indices in sample.settings.rounds(group.scope):
                specs = (spec for form in group.forms for spec in form)
                tensors.update(stored(spec, sample, indices) for spec in specs)
    return Observation(engine, sample, tensors)


def _place(engine, samples, found):
    """The groups as vLLM treats them. Where it loads no usual form, other spellings are tried."""
    observations = {id(sample): _observe(engine, sample, found) for sample in samples}
    groups = [place_group(group, seen, observations) for group, seen in found]
    parameters = observations[id(samples[0])].whole["parameters"]
    retries = {
        position: (replace(group, forms=tuple(others)), seen)
        for position, (group, seen) in enumerate(found)
        if seen and not is_loaded(groups[position].forms[0])
        if (others := other_spellings(group, samples[0].model, parameters))
    }
    if retries:
        retried = {id(sample): _observe(engine, sample, retries.values()) for sample in samples}
        for position, (group, seen) in retries.items():
            others = place_group(group, seen, retried).forms
            loaded = (form for form in others if rank(form) < rank(groups[position].forms[0]))
            groups[position] = replace(group, forms=(*loaded, *groups[position].forms))
    return groups, observations


def _with_orientation(engine, samples, group):
    """Each stack of experts is offered to vLLM both ways up."""

    def placed(form, sample, indices):
        observation = Observation(engine, sample, dict(stored(s, sample, indices) for s in form))
        return tuple(observation.place(spec, indices) for spec in form)

    def oriented(form):
        places = ((s, indices) for s in samples for indices in s.settings.rounds(group.scope))
        if not (form[0].name.endswith(".{e}") and (place := next(places, None))):
            return form
        turned = placed([replace(spec, kind=_TURNED.get(spec.kind)) for spec in form], *place)
        if not is_loaded(turned):
            return form
        return tuple(replace(s, loads_either_way=True) for s in form) if is_loaded(form) else turned

    return replace(group, forms=tuple(sorted(map(oriented, group.forms), key=rank)))


def _text_prefixes(model, groups):
    embedding = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is embedding), None)
    name = model.all_tied_weights_keys.get(f"{name}.weight", str(name)).removesuffix(".weight")
    spellings = next((g.forms for g in groups if any(form[0].name == name for form in g.forms)), ())
    return [*dict.fromkeys("".join(form[0].name.rpartition(".")[:2]) for form in spellings)] or [""]


def _ignored_tensors(model):
    """Patterns for the tensors that transformers drops without a word, in whichever layer."""
    modules = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) for m in model.modules())
    patterns = (pattern for each in modules for pattern in each or ())
    return {
        re.sub(r"(?<=\.)\d+(?=\\?\.)", r"\\d+", pattern)
        for pattern in patterns
        if "mtp" not in pattern and not re.search(r"\d\\?\.(\.\*|\*)?$", pattern)
    }


def _gpu_refusals(engine, sample):
    answers = {
        each: engine.ask(sample.as_saved(), capability=each) for each in RECORDED_CAPABILITIES
    }
    return {
        capability: answer["error"].partition(" with AttentionSelectorConfig")[0][:200]
        for capability, answer in answers.items()
        if "error" in answer and not answer["is_ours"]
    }


def _ignored_keys(engine, sample, groups):
    key = sample.text_key("head_dim")
    hidden, heads = (
        sample.settings.get(sample.text_key(k)) for k in ("hidden_size", "num_attention_heads")
    )
    changed = sample.changing(
        {key: 64 if sample.settings.get(key, hidden and heads and hidden // heads) != 64 else 128}
    )
    if not changed.config or changed.rounds is None:
        return []
    tensors = {}
    for group in groups:
        for indices in [*sample.settings.rounds(group.scope)][:1]:
            for spec in (
                spec for spec in group.forms[0] if spec.placement and spec.fate == "loaded"
            ):
                name, shape = stored(spec, changed, indices)
                if (name, shape) != stored(spec, sample, indices):
                    tensors[name] = shape
    if not tensors:
        return []
    before, after = (engine.ask(each.as_saved(), 1, {"nothing": [1]}) for each in (sample, changed))
    return [key] if before.get("layers") == after.get("layers") else []


def _required_keys(engine, sample, tensors):
    """The vendor's keys without which vLLM fails, or loads fewer tensors."""

    def loaded(config):
        outcomes = engine.ask(config, 1, tensors).get("outcomes", {})
        return {name for name, outcome in outcomes.items() if outcome and isinstance(outcome, list)}

    written = json.loads(sample.config.to_json_string())
    keys = vendor_keys(written.get("text_config") or written)
    inner = [(key, name) for key, value in keys.items() if type(value) is dict for name in value]
    required = []
    for *outer, key in [*zip(keys), *inner]:
        without = sample.as_saved()
        del reduce(getitem, outer, without.get("text_config") or without)[key]
        if not loaded(without) >= loaded(sample.as_saved()):
            required.append(".".join([*outer, key]))
    return required


def _ties(engine, sample):
    def lacks_head(config):
        answer = engine.ask(config, 1, {"nothing": [1]})
        return not any(name.endswith("lm_head.weight") for name in answer.get("parameters", ()))

    if not (tied := with_tying(sample, True)).config:
        return "config"
    config = tied.as_saved()
    if not lacks_head(config):
        return ""
    if "text_config" in config:
        config["text_config"]["tie_word_embeddings"] = False
    return "config" if lacks_head(config) else "text_config"


def _fates_of_unexpected(engine, sample, groups):
    specs = (spec for group in groups for spec in group.forms[0] if spec.placement)
    spec = next((s for s in specs if s.placement.split == "inputs" and "vis" not in s.name), None)
    layers = sample.settings.get(sample.text_key("num_hidden_layers"))
    if spec is None or not layers:
        return {}
    module = spec.name.format(i=0, j=0, e=0)
    names = {
        "other": f"{module}.other",
        "bias": f"{module}.bias",
        "draft": spec.name.format(i=layers, j=0, e=0) + ".weight",
        "mtp": "mtp.layers.0.other.weight",
    }
    drafting = sample.as_saved()
    (drafting.get("text_config") or drafting)["num_nextn_predict_layers"] = 1
    outcomes = engine.ask(drafting, 1, dict.fromkeys(names.values(), (8,))).get("outcomes", {})
    return {
        kind: "skipped" if outcomes[name] == [] else "refused"
        for kind, name in names.items()
        if name in outcomes
    }
