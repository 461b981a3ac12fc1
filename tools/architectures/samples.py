"""Configs with few layers that, between them, have every tensor that a class can have."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
import transformers
from transformers.models.auto import modeling_auto

from repack.errors import CheckpointError
from repack.model.settings import Settings, UntracedError, keys_of
from tools.architectures.formulas import Traced, trace_config
from tools.architectures.vendors import REAL_SETTINGS, vendor_keys

MOST_LAYERS = 13
MOST_VARIANTS = 6
EXPERT_COUNT = re.compile(r"(^|\.)(num_(local_|routed_)?experts|n_routed_experts|moe_num_experts)$")
CHOSEN_EXPERTS = re.compile(
    r"(^|\.)(num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|moe_top_k)$"
)
_EXPERT_GROUPS = re.compile(r"(^|\.)(n_group|topk_group|num_expert_group)$")
_GUESSES = {"head_dim": 128, "heads": 4, "experts": 8, "layers": 2, "": 512}
"""What to try for a size that has no default, by the end of its name."""


@dataclass(frozen=True)
class Sample:
    cls: type
    tensors: list[Traced]
    raw: dict

    def changing(self, values):
        raw = copy.deepcopy(self.raw)
        for key, value in values.items():
            *path, last = key.split(".")
            holder, settings = raw, self.settings
            for step in path:
                settings = settings and getattr(settings, step)
                if not holder.get(step):
                    holder[step] = self._sub_config(settings)
                holder = holder[step]
            holder[settings.stored_key(last).rpartition(".")[2] if settings else last] = value
        return Sample(self.cls, self.tensors, raw)

    def _sub_config(self, settings):
        """The JSON that says what the class would assume if it were left out."""
        if settings is None or settings.raw is self.raw:
            return {}
        return {"model_type": settings.formulas.model_type} | copy.deepcopy(settings.raw)

    @cached_property
    def settings(self):
        return Settings(self.raw, trace_config(self.cls.config_class.model_type), find=trace_config)

    def text_key(self, key):
        return f"text_config.{key}" if self.settings.get("text_config") else key

    @cached_property
    def keys(self):
        """The dotted path of every setting."""

        def below(settings, prefix):
            yield from (prefix + key for key in settings.formulas.settings)
            for key in settings.formulas.sub_configs:
                yield prefix + key
                if inner := settings.get(key):
                    yield from below(inner, f"{prefix}{key}.")

        formulas = (f for t in self.tensors for f in (*t.shape, *(text for _, text in t.scope)))
        return sorted({*below(self.settings, ""), *(key for f in formulas for key in keys_of(f))})

    @cached_property
    def rounds(self):
        """The loop variables of every instance of each tensor. None if the formulas fail."""
        try:
            rounds = [list(self.settings.rounds(tensor.scope)) for tensor in self.tensors]
            for tensor, found in zip(self.tensors, rounds, strict=True):
                for formula in tensor.shape if found and "unknown" not in tensor.shape else ():
                    self.settings.count(formula, found[0], most=1 << 40)
        except (CheckpointError, UntracedError):
            return None
        return rounds

    @property
    def present(self):
        return {position for position, found in enumerate(self.rounds or ()) if found}

    @cached_property
    def config(self):
        """The real config, or None if its class refuses it."""
        with suppress(Exception):
            return self.cls.config_class.from_dict(copy.deepcopy(self.raw))

    @cached_property
    def model(self):
        with suppress(Exception), torch.device("meta"):
            return self.cls._from_config(copy.deepcopy(self.config), attn_implementation="eager")

    def as_saved(self):
        """config.json, as transformers writes it, with the vendor's own keys."""
        saved = json.loads(self.config.to_json_string())
        text = saved.get("text_config") or saved
        text |= vendor_keys(text)
        return saved | {"architectures": self.raw["architectures"], "dtype": "bfloat16"}

    def differences(self):
        """Where the formulas and the real model disagree."""
        real = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        traced = {}
        for tensor, found in zip(self.tensors, self.rounds, strict=True):
            for indices in found:
                name = spell(tensor.name, indices)
                shape = (self.settings.evaluate(formula, indices) for formula in tensor.shape)
                traced[name] = real.get(name) if "unknown" in tensor.shape else tuple(shape)
        return [name for name in real | traced if real.get(name) != traced.get(name)]


def model_classes():
    """The generating class of each model type. A wrapper wins over its text model."""
    names = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    }
    classes = (getattr(transformers, name, None) for name in dict.fromkeys(names.values()))
    return {
        cls.config_class.model_type: cls for cls in classes if getattr(cls, "config_class", None)
    }


def spell(pattern, indices, expert=0):
    return pattern.format(**dict(zip("ijk", indices, strict=False)), e=expert)


def first_sample(cls, tensors, raw):
    """The default config, completed, and cut down to few layers and experts."""
    sample = _with_even_heads(_completed(Sample(cls, tensors, raw)))
    counts = {f for n in sample.present for variable, f in tensors[n].scope if variable}
    for key in sorted({key for formula in counts for key in keys_of(formula)}):
        if type(count := sample.settings.get(key)) is int:
            least = 2 if key.startswith("vision") else 1  # LLaVA does without a tower's last layer
            shorter = (sample.changing({key: n}) for n in range(least, min(count, MOST_LAYERS)))
            sample = next((s for s in shorter if s.present >= sample.present and s.config), sample)
    return _with_few_experts(sample)


def variants(sample):
    """Samples that differ from this one in a setting, and have tensors that it lacks."""
    conditions = " ".join(text for tensor in sample.tensors for _, text in tensor.scope)
    derived = " ".join(
        trace.settings.get(k.rpartition(".")[2], "")
        for k in keys_of(conditions)
        for trace in _classes(sample)
    )
    names = {*re.findall(r"\w+", f"{conditions} {derived}")}
    keys = [key for key in sample.keys if key.rpartition(".")[2] in names]
    biases = {
        key: True for key in keys if key.endswith("bias") and sample.settings.get(key) is False
    }
    changes = [
        {key: value}
        for key in keys
        if key not in biases
        for value in _others(sample, key, conditions)
    ]
    candidates = [_with_few_experts(_completed(sample.changing(change))) for change in changes]
    candidates.append(sample.changing(biases))
    seen, chosen = sample.present, []
    for candidate in sorted(candidates, key=lambda each: -len(each.present - sample.present)):
        if candidate.present - seen and len(chosen) < MOST_VARIANTS and candidate.model:
            seen |= candidate.present
            chosen.append(candidate)
    return chosen


def with_tying(sample, is_tied):
    key = "tie_word_embeddings"
    return sample.changing({key: is_tied, sample.text_key(key): is_tied})


def _classes(sample):
    root = sample.settings
    inner = (root.get(key) for key in root.formulas.sub_configs)
    return [root.formulas, *(each.formulas for each in inner if each)]


def _others(sample, key, conditions):
    value = sample.settings.get(key)
    words = sorted({*re.findall(r"== '(\w+)'", conditions)} - {"xielu"})
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [[word, *value[1:]] for word in words]
    if isinstance(value, str):
        return words
    if value is None:
        return [{} if key.endswith("_config") else _guess(key)]
    return ([None, 0, 1, 2] if value else [_guess(key), 1]) if isinstance(value, int) else []


def _guess(key):
    return next(guess for end, guess in _GUESSES.items() if key.endswith(end))


def _completed(sample):
    for settings in [sample.settings, sample.settings.get("text_config")]:
        additions = REAL_SETTINGS.get(settings.formulas.model_type, {}) if settings else {}
        prefix = "" if settings is sample.settings else "text_config."
        sample = sample.changing(
            {prefix + k: v for k, v in additions.items() if k not in settings.raw}
        )
    if sample.rounds is not None and sample.config:
        return sample
    used = {key for tensor in sample.tensors for f in tensor.shape for key in keys_of(f)}
    for key in sample.keys:
        is_size = key in used or CHOSEN_EXPERTS.search(key)
        if (
            is_size
            and sample.settings.get(key) is None
            and sample.settings.get(key.rpartition(".")[0] or "raw") is not None
        ):
            sample = sample.changing({key: _guess(key)})
    return sample


def _with_even_heads(sample):
    heads, kv_heads = (
        sample.text_key(key) for key in ("num_attention_heads", "num_key_value_heads")
    )
    now, now_kv = sample.settings.get(heads, 4), sample.settings.get(kv_heads, 4)
    if type(now) is not int or not (now % 4 or (now_kv % 4 and 4 % now_kv)):
        return sample
    even = sample.changing(
        {heads: 16} | ({kv_heads: 16 if now == now_kv else 4} if kv_heads in sample.keys else {})
    )
    return even if even.config else sample


def _with_few_experts(sample, experts=8):
    fewer = {}
    for key in sample.keys:
        value = sample.settings.get(key)
        if EXPERT_COUNT.search(key) and type(value) is int and value > experts:
            fewer[key] = experts
        elif CHOSEN_EXPERTS.search(key) and type(value) in (int, type(None)):
            fewer[key] = 2
        elif _EXPERT_GROUPS.search(key):
            fewer[key] = 1
    smaller = sample.changing(fewer)
    return smaller if smaller.present >= sample.present and smaller.config else sample
