"""Sizes that tensor parallelism or a kernel cannot take."""

from repack.validate.subject import config_rule

config_rule.describe(
    "head-split",
    """The attention heads cannot be shared out among the ranks.

    The TP size must divide the number of heads. It must also divide the number of KV heads, or be a
    multiple of it, in which case ranks hold copies. Heads of zeros can be added without changing
    what the model computes.
    """,
    remedy="Use a TP size that works, or add zero heads with `repack fix`.",
    blame="target",
    symptoms=(
        r"Total number of attention heads \(\d+\) must be divisible",
        r"assert self\.total_num_(kv_)?heads % tp_size == 0",
        r"Error: \d\d? is not divisible by \d+",
        r"assert tp_size % self\.total_num_kv_heads == 0",
    ),
)

config_rule.describe(
    "width-split",
    """The MLP, the experts or the vocabulary cannot be shared out among the ranks.

    Each rank takes an equal slice of the MLP, of every expert, and of the vocabulary once that is
    padded to a multiple of 64. With `--enable-expert-parallel`, ranks take whole experts instead.
    """,
    remedy="Use a TP size that works, or pad the width with `repack fix`.",
    blame="target",
    symptoms=(
        r"AssertionError: \d+ is not divisible by \d+",
        r"assert self\.intermediate_size % tp_size == 0",
        r"Tensor parallel size \d+ is greater than the number of experts",
    ),
)

config_rule.describe(
    "tower-split",
    """The vision tower cannot be shared out among the ranks.

    By default vLLM cuts the tower's heads and MLP as it does the text model's. With
    `--mm-encoder-tp-mode data`, each rank holds a whole copy instead. `fix` can pad the MLP, but
    does not add heads to a tower.
    """,
    remedy="Use a TP size that works, or serve with `--mm-encoder-tp-mode data`.",
    blame="target",
    symptoms=(r"Error: \d+ is not divisible by \d+",),
)

config_rule.describe(
    "no-attention-backend",
    """The engine has no attention kernel for this architecture on this GPU.

    Sparse latent attention, as in DeepSeek V3.2 and GLM-5, needs Hopper or later. No change to the
    weights helps.
    """,
    remedy="Serve it on a GPU that has one.",
    blame="target",
    symptoms=(r"No valid attention backend found",),
)

config_rule.describe(
    "group-split",
    """A rank's share of a module's inputs ends inside a group of scales.

    Tensor parallelism cuts the inputs of `o_proj` and `down_proj`, and each share must hold whole
    groups. A width that is no multiple of the group size fails on one GPU too. vLLM refuses AWQ and
    pack-quantized weights like this. Recent releases load GPTQ and FP4 without an error: Machete
    then crashes at the first forward pass, and Humming pairs the weights with the wrong scales.
    Padding with zeros and splitting the groups are both exact.
    """,
    remedy="Use a TP size that works, or pad or regroup with `repack fix`.",
    blame="target",
    symptoms=(
        r"MXFP\d requires (the partitioned )?input size (to be )?divisible",
        r"in features size is not multiple of 16",
        r"input size is not aligned with the quantized weight shape",
        r"input_size_per_partition ?= ?\d+.{0,200} is not divisible by group_size",
        r"WNA16 MoE .{0,200} to be divisible by group_size",
        r"must evenly divide both hidden size",
        r"assert input_size_per_partition % group_size == 0",
        r"assert group_size >= 32",
        r"size_k = \d+, is not divisible by b_scales",
    ),
)

config_rule.describe(
    "block-split",
    """A rank's share of a module, or one part of a fused layer, ends inside an FP8 block.

    Each block has one scale, so a block cannot span two ranks, nor two of the modules that vLLM
    joins. Under `quant_method: fp8`, recent releases skip that check for fused layers and apply the
    wrong scales.
    """,
    remedy="Use a TP size that works, or pad with `repack fix`.",
    blame="target",
    symptoms=(
        r"is not divisible by weight quantization block_[nk] = \d+",
        r"No FP8 MoE backend supports the deployment",
    ),
)

config_rule.describe(
    "word-split",
    """A rank's share of a module ends inside a 32-bit word of packed codes.

    A word holds eight 4-bit codes, and 3-bit codes fill whole words only in runs of 32. vLLM cuts
    tensors between words, so it builds such a layer and then cannot fill it.
    """,
    remedy="Use a TP size that works, or pad with `repack fix`.",
    blame="target",
    symptoms=(
        r"output size is not aligned with the quantized weight shape",
        r"must be divisible by packed_factor",
    ),
)

config_rule.describe(
    "kernel-shape",
    """The only kernel for this scheme does not take the layer's shape.

    Kernels work in tiles. Before vLLM 0.24, Marlin needs a multiple of 128 inputs and 64 outputs on
    each rank. The marlin-24 kernel has been seen to need 512 outputs, and says so only at the first
    forward pass.
    """,
    remedy="Use a TP size that works, or pad or convert with `repack fix`.",
    blame="target",
    symptoms=(
        r"No Marlin thread config for input_size_per_partition",
        r"prob_[mnk] = \d+ is not divisible by thread_[mnk] = \d+",
        r"is not divisible by\s+min_thread_[nk] = \d+",
        r"Failed to find a kernel that can implement the WNA16",
        r"(hidden_size|per_partition)=\d+ must be divisible by 256",
        r"assert .?b\.shape\[0\] % 16 == 0",
    ),
)

config_rule.describe(
    "kernel-limit",
    """vLLM chooses a kernel and loads the weights, and the kernel then refuses them.

    vLLM does not know all that its kernels ask for, so these models stop while their weights are
    repacked, or at the first forward pass. Marlin takes FP8 blocks of 128 only, Humming takes whole
    blocks only, and CUTLASS has no INT8 for Blackwell. docs/vllm.md lists such limits.
    """,
    remedy="Use another TP size, GPU or release, or reshape or convert it with `repack fix`.",
    blame="target",
    symptoms=(
        r"Int8 not supported on SM\d*",
        r"last dimension of `x` \d+ must be divisible by `group_size`",
        r"weight(_scale)? shape mismatched: attr",
        r"No compatible Humming input schema",
        r"Humming does not support asymmetric",
        r"assert self\.is_static_input_scheme is False",
        r"BLOCK_SIZE_K // group_size must be one of",
        r"size_k must divisible by BLOCK_SIZE_K",
        r"unsupported by Marlin tiles",
        r"object has no attribute 'orig_dtype'",
        r"Intermediate size padding for w1 and w3",
    ),
)

config_rule.describe(
    "kernel-fault",
    """A kernel computes wrong numbers for this shape, and raises no error.

    Marlin's experts are wrong when a rank's expert width is exactly one group. Smaller groups or
    wider experts avoid that, and both are exact. On an H100, recent releases use Humming instead,
    which is right, so there it is a warning. Marlin is also wrong for act-order weights at a TP
    size above 1, in the last releases that took them.
    """,
    remedy="Use a TP size that works, or pad or regroup with `repack fix`.",
    blame="target",
)

config_rule.describe(
    "channel-scales-lost",
    """vLLM 0.5.2 and 0.5.3 lose per-channel scales when a layer's inputs are cut.

    Those releases give `o_proj` and `down_proj` an empty scale tensor for pack-quantized weights,
    and the kernel reads past its end. One GPU is fine. Repeating each channel's scale for groups of
    128 is exact and avoids the fault.
    """,
    remedy="Use vLLM 0.5.4 or later, or regroup with `repack fix`.",
    blame="target",
    symptoms=(r"illegal memory access",),
)
