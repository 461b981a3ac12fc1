"""Picks a checkpoint's architecture: a listed family, or the layout that its tensors fit."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from repack.checkpoint.json_file import Json
from repack.checkpoint.tensor import Tensor
from repack.errors import CheckpointError, UnsupportedError
from repack.model.architecture import Architecture
from repack.model.families import (
    FAMILIES,
    MIXTRAL_EXPERTS,
    NESTED_TOWERS,
    PROJECTIONS,
    STOCK_CLASS,
    TEXT_MODEL_TYPES,
    UNTIED_WRAPPERS,
    WRAPPERS,
    Experts,
    Family,
)
from repack.model.geometry import EXPERT_COUNT_KEYS, ROLE_AXES, read_count, read_geometry
from repack.model.names import Naming, find_naming, is_mangled

_HEADLESS_CLASS = re.compile(r"((?<!LMHead)Model|Classification|QuestionAnswering)$")
_STACKED_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj")
_LAYER_NORM = re.compile(r"(\w+norm)\.weight")
_KV_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "_zero_point", "inv_freq")


def text_config(config: Json) -> Json:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def identify(config: Json, tensors: Mapping[str, Tensor]) -> Architecture:
    """Raises UnsupportedError if no layout fits, and CheckpointError if the config is malformed."""
    text = text_config(config)
    outer_type, class_name = str(config.get("model_type")), _class_name(config)
    model_type = str(text.get("model_type") or TEXT_MODEL_TYPES.get(outer_type, outer_type))
    naming = find_naming(tensors, multimodal=text is not config or "vision_config" in config)
    naming = naming._replace(nests_tower=outer_type in NESTED_TOWERS)
    if model_type not in FAMILIES:
        return _fit_layout(config, model_type, naming, tensors)
    family = FAMILIES[model_type]
    if family.experts is MIXTRAL_EXPERTS:
        family = replace(family, experts=_mixtral_experts(tensors))
    architecture = _build(config, model_type, family, naming, tensors)
    if architecture.geometry.experts and _STACKED_EXPERTS.search("\n".join(tensors)):
        raise UnsupportedError(f"{model_type} with its experts stacked in one tensor")
    if model_type == "mixtral" and any(".mlp.experts." in name for name in tensors):
        raise UnsupportedError(f"{model_type} with its experts under other names")
    is_stock = outer_type in WRAPPERS if naming.multimodal else STOCK_CLASS.fullmatch(class_name)
    if not is_stock:
        # A new wrapper, a draft model or remote code borrows the type, and may have other modules.
        _fit_layout(config, class_name or outer_type, naming, tensors)
    return architecture


def _mixtral_experts(names: Iterable[str]) -> Experts:
    """Quantizers under transformers 5 save w1, w3 and w2 by the usual names. vLLM reads both."""
    if any(".gate_proj." in name and "block_sparse_moe.experts." in name for name in names):
        return replace(MIXTRAL_EXPERTS, projections=PROJECTIONS)
    return MIXTRAL_EXPERTS


def _class_name(config: Json) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _is_tied(config: Json, family: Family, tensors: Mapping[str, Tensor]) -> bool:
    key = "tie_word_embeddings"
    if stated := [holder[key] for holder in (config, text_config(config)) if key in holder]:
        return any(stated)
    outer_type = str(config.get("model_type"))
    if key in family.defaults or outer_type in FAMILIES or outer_type in UNTIED_WRAPPERS:
        return bool(family.defaults.get(key))
    return not any("lm_head." in name for name in tensors)


def _build(
    config: Json, model_type: str, family: Family, naming: Naming, tensors: Mapping[str, Tensor]
) -> Architecture:
    settings = family.defaults | text_config(config)
    geometry = read_geometry(settings, family)
    stored_drafts = sum(
        f"{naming.text}layers.{geometry.layers + extra}.input_layernorm.weight" in tensors
        for extra in range(read_count(settings, "num_nextn_predict_layers", 0, most=64))
    )
    return Architecture(
        model_type,
        listed=model_type in FAMILIES,
        family=family,
        geometry=geometry,
        settings=settings,
        naming=naming,
        tied=_is_tied(config, family, tensors),
        draft_layers=stored_drafts,
        generates=not _HEADLESS_CLASS.search(_class_name(config)),
    )


def _fit_layout(
    config: Json, model_type: str, naming: Naming, tensors: Mapping[str, Tensor]
) -> Architecture:
    unknown = UnsupportedError(f"the architecture {model_type!r}, which fits no known layout")
    if not tensors:
        raise UnsupportedError(f"the architecture {model_type!r}, whose tensors it has not seen")
    layer = re.compile(re.escape(naming.text) + r"layers\.(\d{1,9})\.(.+)")
    corrected = {name: naming.correct(name) for name in tensors}
    renamed = [name for name, right in corrected.items() if right not in (name, f"model.{name}")]
    if renamed and not any(map(is_mangled, renamed)):
        raise unknown  # its own loader may look for just these names
    tensors = {corrected[name]: tensor for name, tensor in tensors.items()}
    try:
        layers = read_count(text_config(config), "num_hidden_layers", None)
        matches = filter(None, map(layer.fullmatch, tensors))
        members = {match[2]: tensors[match[0]] for match in matches if int(match[1]) < layers}
        if not members:
            raise unknown
        family = _family_of(text_config(config), members)
        architecture = _build(config, model_type, family, naming, tensors)
        if _norm_spans_heads(members, architecture):
            family = replace(family, qk_norm="across heads")
            architecture = replace(architecture, family=family)
        expected = architecture.matrices.keys() | architecture.vectors.keys()
    except CheckpointError:
        raise unknown from None

    # Each kind of tensor must have a place, and each place a tensor in at least one layer.
    places = {match[2] for name in expected if (match := layer.fullmatch(name))}
    found = {name if name in places else name.rpartition(".")[0] for name in members}
    strangers = {name for name in members if name not in places}
    strangers = {name for name in strangers if name.rpartition(".")[0] not in places}
    if any(not name.endswith(_KV_SCALES) for name in strangers) or places - found:
        raise unknown
    if not _widths_fit(architecture, tensors) or _renames_an_end(architecture, tensors):
        raise unknown
    return architecture


def _family_of(settings: Json, members: Mapping[str, Tensor]) -> Family:
    def has(start: str) -> bool:
        return any(name.startswith(start) for name in members)

    experts = None
    if has("block_sparse_moe."):
        experts = _mixtral_experts(members)
    elif any(settings.get(key) for key in EXPERT_COUNT_KEYS):
        own_width = "moe_intermediate_size" in settings
        experts = Experts(
            width_key="moe_intermediate_size" if own_width else "intermediate_size",
            shared="shared_expert" if has("mlp.shared_expert.") else "shared_experts",
            router_bias=has("mlp.gate.e_score_correction_bias"),
        )
    is_fused = has("self_attn.qkv_proj.")
    blocks = ("self_attn", "mlp")
    norms = tuple(match[1] for name in members if (match := _LAYER_NORM.fullmatch(name)))
    return Family(
        attention="latent" if "kv_lora_rank" in settings else "fused" if is_fused else "split",
        fused_mlp=has("mlp.gate_up_proj."),
        norms=norms,
        offset_norms=True,
        qk_norm="per head" if has("self_attn.q_norm.") else None,
        biased=tuple(r for r in ROLE_AXES if any(has(f"{b}.{r}_proj.bias") for b in blocks)),
        experts=experts,
        reads_head_dim=False,
    )


def _norm_spans_heads(members: Mapping[str, Tensor], architecture: Architecture) -> bool:
    norm = members.get("self_attn.q_norm.weight")
    return norm is not None and norm.shape != (architecture.geometry.head_dim,)


def _widths_fit(architecture: Architecture, tensors: Mapping[str, Tensor]) -> bool:
    """Whether every role has a module with the outputs that the config gives it."""
    geometry = architecture.geometry
    unconfirmed = {slot.role for slot in architecture.matrices.values()} - {"head"}
    for name, slot in architecture.matrices.items():
        if slot.role in unconfirmed:
            rows = geometry.shape(slot.role)[0]
            suffixes = ("weight", "weight_packed", "scales", "scale_packed", "bitmask")
            if any(rows in t.shape for s in suffixes if (t := tensors.get(f"{name}.{s}"))):
                unconfirmed.remove(slot.role)
    return not unconfirmed


def _renames_an_end(architecture: Architecture, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the final norm or the head is of another kind or name, rather than lost."""
    naming = architecture.naming
    ends = {name.rpartition(".")[0] for name in tensors if ".layers." not in name}
    wanted = {f"{naming.text}embed_tokens", f"{naming.text}norm"}
    absent = (wanted | ({naming.head} if architecture.stores_head else set())) - ends
    return f"{naming.text}norm.bias" in tensors or bool(absent and ends - wanted - {naming.head})
