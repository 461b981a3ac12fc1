"""The architectures that repack knows, as data. An entry follows transformers' model class."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from repack.checkpoint.json_file import Json

QKV = ("q", "k", "v")
MLP = ("gate", "up", "down")
USUAL_NORMS = ("input_layernorm", "post_attention_layernorm")
SANDWICH_NORMS = (*USUAL_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Experts:
    block: str = "mlp"
    projections: tuple[str, str, str] = PROJECTIONS
    """The names of gate, up and down."""

    width_key: str = "moe_intermediate_size"
    shared: Literal["shared_expert", "shared_experts"] | None = None
    linear_router: bool = False
    """Engines build the router as a linear layer, which the quantization config then covers."""

    router_bias: bool = False


@dataclass(frozen=True)
class Family:
    attention: Literal["split", "fused", "latent"] = "split"
    fused_mlp: bool = False
    norms: tuple[str, ...] = USUAL_NORMS
    offset_norms: bool = False
    """A norm multiplies by one plus its weight, or it is not known that it does not."""

    qk_norm: Literal["per head", "across heads"] | None = None
    biased: tuple[str, ...] = ()
    """The roles that always have a bias."""

    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The roles that have a bias if a config key is true."""

    experts: Experts | None = None
    reads_head_dim: bool = True
    """transformers takes the head size from the config, so that heads can be added."""

    heads_divide_hidden: bool = False
    """transformers 5 refuses a config whose number of heads does not divide the hidden size."""

    defaults: Json = field(default_factory=dict)
    """What transformers assumes for the keys that real configs leave out."""


_ATTENTION_BIAS = {"attention_bias": (*QKV, "o")}
_SEVEN_B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 256000,
    "tie_word_embeddings": True,
}

_QWEN = _SEVEN_B | {"intermediate_size": 22016, "num_key_value_heads": 32, "vocab_size": 151936}
_QWEN_VL = {
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}
_MISTRAL = _SEVEN_B | {"intermediate_size": 14336, "num_key_value_heads": 8}

LLAMA = Family(
    bias_flags=_ATTENTION_BIAS | {"mlp_bias": MLP}, heads_divide_hidden=True, defaults=_SEVEN_B
)
QWEN2 = Family(biased=QKV, defaults=_QWEN)
QWEN2_VL = replace(QWEN2, reads_head_dim=False, defaults=_QWEN_VL)
QWEN3 = Family(qk_norm="per head", bias_flags=_ATTENTION_BIAS, defaults=_QWEN | {"head_dim": 128})
QWEN3_MOE = replace(QWEN3, experts=Experts(linear_router=True), defaults={})
GEMMA2 = Family(
    norms=SANDWICH_NORMS,
    offset_norms=True,
    bias_flags=_ATTENTION_BIAS,
    heads_divide_hidden=True,
    defaults=_GEMMA,
)
GEMMA3 = replace(GEMMA2, qk_norm="per head", defaults=_GEMMA | {"vocab_size": 262208})
DEEPSEEK_V2 = Family(
    attention="latent",
    bias_flags={"attention_bias": ("q_a", "kv_a", "o")},
    experts=Experts(shared="shared_experts"),
    reads_head_dim=False,
    defaults={
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
)
MIXTRAL_EXPERTS = Experts("block_sparse_moe", ("w1", "w3", "w2"), "intermediate_size")

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": Family(defaults=_MISTRAL),
    "mixtral": Family(experts=MIXTRAL_EXPERTS, defaults=_MISTRAL | {"num_local_experts": 8}),
    "qwen2": QWEN2,
    "qwen2_vl": QWEN2_VL,
    "qwen2_vl_text": QWEN2_VL,
    "qwen2_5_vl": QWEN2_VL,
    "qwen2_5_vl_text": QWEN2_VL,
    "qwen2_moe": Family(
        bias_flags={"qkv_bias": QKV},
        experts=Experts(shared="shared_expert"),
        defaults={"qkv_bias": True},
    ),
    "qwen3": QWEN3,
    "qwen3_vl_text": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_vl_moe_text": QWEN3_MOE,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "phi3": Family(attention="fused", fused_mlp=True),
    "deepseek_v2": replace(DEEPSEEK_V2, heads_divide_hidden=True),
    "deepseek_v3": replace(DEEPSEEK_V2, experts=Experts(shared="shared_experts", router_bias=True)),
}

TEXT_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "llava": "llama",
    "llava_next": "llama",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
"""The model type of a wrapper's `text_config`, where it may go unstated."""

WRAPPERS = {*TEXT_MODEL_TYPES, "qwen2_vl", "qwen2_5_vl", "llava_onevision", "idefics3"}
"""Wrappers known to leave their text model as it is. Others must be seen to."""

UNTIED_WRAPPERS = ("llava", "llava_next", "llava_onevision", "idefics3", "qwen3_vl")
"""Wrappers known not to tie the head unless told to. For others, the tensors decide."""

NESTED_TOWERS = ("gemma3", "llava")
"""The wrappers whose vision tower is CLIP or SigLIP."""

STOCK_CLASS = re.compile(
    r"|(Llama|LLaMA|Mistral|Mixtral|Qwen[23](Moe)?|Gemma[23](Text)?|Phi3|DeepseekV[23])"
    r"(Model|For(CausalLM|(Sequence|Token)Classification|QuestionAnswering|\w*RewardModel))"
)
"""The classes of the families above. Any other only borrows a listed model type."""
