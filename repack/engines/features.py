"""Which releases of vLLM have each feature or fault, and whether SGLang shares it.

The bounds come from the source of 41 releases, and are held to the ones that have a profile. Where
a bound lies between two of them, the releases in between get the benefit of the doubt.
"""

from typing import NamedTuple

Version = tuple[int, int, int]
NEVER: Version = (10_000, 0, 0)


class Span(NamedTuple):
    """The releases of vLLM from `first` to `last`."""

    first: Version = (0, 0, 0)
    last: Version = NEVER
    in_sglang: bool = False


ALWAYS = Span(in_sglang=True)
NO_RELEASE = Span(first=NEVER)
VLLM_ONLY = Span()
SGLANG_ONLY = Span(first=NEVER, in_sglang=True)

# GPUs and dtypes
PASCAL_AND_VOLTA = Span(last=(0, 21, 0))
BUILT_FROM_TURING_ON = Span(first=(0, 36, 0))
HOPPER_AND_OLDER_ONLY = Span(last=(0, 7, 3))
MARLIN_ON_TURING = Span(first=(0, 14, 0))
FP8_CACHE_NEEDS_HARDWARE = Span(first=(0, 24, 0))
DTYPE_FITS_GPU = Span(first=(0, 9, 0))
FLOAT16_BAN = Span(first=(0, 9, 1))
PLAIN_AWQ_BFLOAT16 = Span(first=(0, 23, 0))

# Models
EXPERT_PARALLEL = Span(first=(0, 8, 0), in_sglang=True)
EXPERT_PARALLEL_NEEDS_EXPERTS = Span(first=(0, 8, 0))
PADS_VOCABULARY_TO_TP = SGLANG_ONLY
FUSED_LATENT_INPUTS = Span(first=(0, 10, 0), in_sglang=True)
ONE_LATENT_SIZE = Span(first=(0, 11, 0), last=(0, 17, 99))
KIMI_LINEAR_PADS_EXPERTS = Span(first=(0, 29, 0))
GLM_CHOOSES_FP8_CACHE = Span(first=(0, 32, 0))
QUANTIZED_LINEAR_ROUTER = Span(first=(0, 11, 0))
TRANSFORMERS_BACKEND = Span(first=(0, 35, 0))
"""Llama, Qwen2, Qwen2-MoE and Phi-3 run on transformers' own model classes."""

SKIPS_SHARED_KV_LAYERS = Span(first=(0, 30, 0), in_sglang=True)
"""Gemma 4's layers that share another's cache get no keys and values of their own."""

HEAD_DIM_KEY = {
    "llama": Span(first=(0, 5, 3)),
    "mistral": Span(first=(0, 5, 3)),
    "mixtral": Span(first=(0, 8, 0)),
    "qwen2": TRANSFORMERS_BACKEND,
    "qwen2_moe": TRANSFORMERS_BACKEND,
    "phi3": Span(first=(0, 5, 3)),
}
"""Where a model class reads `head_dim`. Otherwise it divides the hidden size by the heads."""

RECORDED_LAYER_NAMES = VLLM_ONLY
"""The table of architectures has this engine's names for its layers."""

FUSED_ON_DISK = VLLM_ONLY
"""A stored `gate_up_proj` is loaded for a class that has `gate_proj` and `up_proj`."""

# Files
PREFERS_CONSOLIDATED = Span(first=(0, 12, 0))
LOOKS_FOR_A_STORED_HEAD = Span(first=(0, 29, 0))
FOLLOWS_INDEX_ANYWHERE = Span(first=(0, 35, 0))

# Memory
TAKES_92_PERCENT = Span(first=(0, 20, 0))
MEASURES_AFTER_WARMUP = Span(first=(0, 34, 0))
"""Such a release takes all that is free, less a margin, unless it is given a share."""

# Flags
AUTO_MODEL_LENGTH = SERVES_TEXT_ALONE = Span(first=(0, 17, 0))
MAX_NUM_SEQS = VLLM_ONLY

# Quantization methods
SKIPS_FLOAT_MODULES = Span(first=(0, 11, 0))
ACT_ORDER = Span(last=(0, 29, 0))

# GPTQ and AWQ
PLAIN_GPTQ = Span(last=(0, 21, 0))
GPTQ_V2 = Span(first=(0, 11, 1))
GPTQ_OVERRIDES = Span(first=(0, 7, 3), in_sglang=True)
GPTQ_OVERRIDES_MATCH_PARTS = SGLANG_ONLY
GPTQ_MARLIN_LAYOUT = Span(last=(0, 10, 1))
GPTQ_HEAD = Span(first=(0, 5, 1), in_sglang=True)
AWQ_MARLIN = Span(first=(0, 5, 3))
AWQ_FALLS_BACK = Span(first=(0, 7, 3))

# compressed-tensors
CT_LEAVES_UNTARGETED = Span(first=(0, 20, 0), in_sglang=True)
CT_PACKED = Span(first=(0, 5, 1))
CT_FP8 = Span(first=(0, 5, 2))
CT_FP8_WEIGHT_ONLY = Span(first=(0, 5, 4))
CT_ACT_ORDER = Span(first=(0, 6, 1), last=ACT_ORDER.last)
CT_ASYMMETRIC_INPUTS = Span(first=(0, 6, 3))
CT_ZERO_POINTS = Span(first=(0, 8, 5))
CT_NVFP4 = Span(first=(0, 9, 0))
CT_FP8_INPUTS_FOR_INT4 = Span(first=(0, 10, 1))
CT_FP8_BLOCKS = Span(first=(0, 11, 0))
CT_MXFP4 = Span(first=(0, 14, 0))
CT_WEIGHT_ONLY_BLOCKS = Span(first=(0, 16, 0))
CT_MXFP8 = Span(first=(0, 20, 0))
CT_HEAD = Span(first=(0, 20, 0), in_sglang=True)
CT_EMBEDDING = Span(first=(0, 23, 0))
CT_ANY_BITS = Span(first=(0, 25, 0))
CT_INT_INPUTS_FOR_PACKED = Span(first=(0, 25, 0))
CT_ANY_BITS_ASYMMETRIC = Span(first=(0, 31, 0))
CT_BLOCKS_WITHOUT_INPUTS = Span(first=(0, 36, 0))
ONLINE_ROTATIONS = Span(first=(0, 10, 2))

# ModelOpt
MODELOPT_FP8 = Span(first=(0, 6, 1))
MODELOPT_NVFP4 = Span(first=(0, 8, 0))
MODELOPT_NVFP4_MARLIN = Span(first=(0, 9, 0))
MODELOPT_NVFP4_EXPERTS = Span(first=(0, 9, 0))
MODELOPT_FP8_EXPERTS = Span(first=(0, 10, 0))
MODELOPT_FP8_CHANNELS_AND_BLOCKS = Span(first=(0, 14, 0))
MODELOPT_MXFP8 = Span(first=(0, 16, 0))
MODELOPT_MIXED = Span(first=(0, 17, 0))
MODELOPT_MXFP8_EXPERTS = Span(first=(0, 18, 0))
MODELOPT_NVFP4_WEIGHT_ONLY = Span(first=(0, 21, 0))
MODELOPT_MIXED_ON_TURING = Span(first=(0, 24, 0))
MODELOPT_FP8_ON_AMPERE = Span(first=(0, 27, 0))
MODELOPT_PARTIAL_BLOCKS = Span(first=(0, 30, 0))
MODELOPT_FP8_WEIGHT_ONLY = Span(first=(0, 36, 0))

# Other producers
AUTO_ROUND = Span(first=(0, 9, 0))
AUTO_ROUND_ANY_BITS = Span(first=(0, 30, 0))
AUTO_ROUND_EXPERTS_AS_ONE = Span(first=(0, 25, 0))
QUARK_FP8 = Span(first=(0, 7, 0))
QUARK_MXFP4 = Span(first=(0, 9, 0))
QUARK_MXFP4_KERNELS = Span(first=(0, 27, 0))
GPT_OSS_MXFP4 = Span(first=(0, 10, 1))
DEEPSEEK_V4_FORMATS = Span(first=(0, 20, 0))
DEEPSEEK_V4_PADS_BLOCKS = Span(first=(0, 22, 0))
MISTRAL_FP8_NAMES = Span(first=(0, 20, 0))

# Sparsity
MARLIN_24 = Span(first=(0, 5, 1), last=(0, 15, 1))
SPARSE_CUTLASS = Span(first=(0, 6, 6), last=(0, 18, 1))
SPARSE_CUTLASS_STUB = Span(first=(0, 19, 0), last=(0, 21, 0))
BITMASK_24 = Span(first=(0, 7, 1), last=SPARSE_CUTLASS.last)
REFUSES_SPARSITY_CONFIG = Span(first=(0, 22, 0), in_sglang=True)

# fp8
FP8_MARLIN = Span(first=(0, 5, 1))
FP8_BLOCKS = Span(first=(0, 6, 6))
FP8_BLOCK_MARLIN = Span(first=(0, 9, 0))
FP8_SKIPS_BLOCK_CHECK = Span(first=(0, 14, 0))

# Kernels
MACHETE = Span(first=(0, 6, 2))
EXLLAMA_FALLBACK = Span(first=(0, 6, 4), last=(0, 35, 0))
EXLLAMA_CHANNELS = Span(last=(0, 20, 99))
INT8_TRITON_FALLBACK = Span(first=(0, 9, 0))
MACHETE_GROUPS_OF_64 = Span(first=(0, 9, 1))
MXFP8_MARLIN = Span(first=(0, 20, 0))
MARLIN_BEFORE_TRITON_BLOCKS = Span(first=(0, 20, 0))
HUMMING = Span(first=(0, 23, 0))
MARLIN_PADS = Span(first=(0, 24, 0))
HUMMING_FP8 = Span(first=(0, 25, 0))
HUMMING_WIDENS_INPUTS = Span(first=(0, 31, 0))
"""It leaves activations in 16 bits where it has no kernel for the declared ones."""

HUMMING_FIRST_ON_HOPPER = Span(first=(0, 32, 0))

# Experts
CT_EXPERTS = Span(first=(0, 6, 0), in_sglang=True)
GPTQ_EXPERTS = Span(first=(0, 6, 1), in_sglang=True)
AWQ_EXPERTS = Span(first=(0, 6, 3), in_sglang=True)
TRITON_INTEGER_EXPERTS = Span(first=(0, 7, 1))
INT8_EXPERTS = Span(first=(0, 9, 0))
FP8_MARLIN_EXPERTS = Span(first=(0, 9, 0))
CT_NVFP4_WEIGHT_ONLY_EXPERTS = Span(first=(0, 12, 0))
CT_IGNORES_EXPERTS = Span(first=(0, 12, 0), in_sglang=True)
CT_ASKS_FOR_USUAL_EXPERT_NAMES = Span(first=(0, 13, 0), last=(0, 31, 0), in_sglang=True)
"""The config is asked about gate_proj, up_proj and down_proj, whatever the experts store."""

TRITON_EXPERTS_NEED_ZERO_POINTS = VLLM_ONLY
CT_ASYMMETRIC_EXPERTS = Span(first=(0, 23, 0))
CT_EXPERTS_SHARE_MARLIN = Span(first=(0, 23, 0))
"""They are prepared by the code for GPTQ's, and so have its fault with a single group."""

MARLIN_PADS_EXPERTS = Span(first=(0, 25, 0))
REFINES_EXPERT_BLOCKS = Span(first=(0, 27, 0), in_sglang=True)

# Faults
STATIC_ORDER_CUTS_EXPERTS = Span(first=(0, 7, 3), last=(0, 23, 0))
CUDA_INT4_EXPERTS = Span(first=(0, 8, 0), last=(0, 26, 0))
CUDA_INT4_EXPERTS_FIT_STEP = Span(first=(0, 13, 0))
CUT_ACT_ORDER_IS_WRONG = Span(first=(0, 26, 0), last=ACT_ORDER.last)
CHANNEL_SCALES_LOST = Span(first=(0, 5, 2), last=(0, 5, 3))
ONLINE_FP8_MARLIN_CRASH = Span(first=(0, 5, 4), last=(0, 5, 4))
OLD_FLASHINFER = Span(first=(0, 5, 1), last=(0, 5, 3))
