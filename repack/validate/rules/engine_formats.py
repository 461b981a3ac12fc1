"""Formats, schemes and configs that a release of vLLM does not take."""

from repack.validate.subject import config_rule

config_rule.describe(
    "unsupported-scheme",
    """The release has no kernel for this way of quantizing.

    Support depends on the format as well as the numbers. vLLM 0.22 dropped GPTQ with zero points, 2
    or 3 bits, or unusual groups, yet it takes the same weights as compressed-tensors. Experts
    support fewer schemes than other layers.
    """,
    remedy="Convert it with `repack fix`, or choose a release that has the kernel.",
    blame="target",
    symptoms=(
        r"Unknown quantization method: gptq\. Must be one of",
        r"Other method \(CompressedTensorsW4A16Sparse24\) is not supported",
        r"The non-Marlin GPTQ CUDA kernel has been removed",
        r"Fused MoE scheme is implemented only for",
        r"Unsupported weight strategy=\w+",
        r"ModelOptFp8Config only supports regular FP8",
        r"does not support w8a8 mxfp8|MXFP8 W8A8 is only implemented",
        r"Failed to find a kernel that can implement the FP8 or INT8",
        r"Forced NVFP4 kernel \w+ is not supported",
        r"only 4-bit weight quantization is supported for AWQ",
        r"Unsupported quantization config: bits=\d+",
        r"Marlin does not support group_size = \d+",
        r"Unsupported num_bits = \d+",
        r"No compressed-tensors compatible scheme was found",
        r"Unsupported FusedMoe scheme",
        r"No \w+ MoE backend supports the deployment",
        r"For (INT8 |FP8 )?Fused MoE layers?, (we require|only format)",
        r"MoE is only supported on CPU",
        r"Only symmetric quantization is supported for (W4A8 )?MoE",
        r"block-wise quantization only supports dynamic activation",
        r"assert weight_quant\.strategy == .group.",
        r"assert self\.weight_quant\.strategy == QuantizationStrategy\.BLOCK",
        r"create tensor with negative dimension",
        r"'NoneType' object has no attribute 'num_bits'",
        r"W4A8 kernels require group quantization",
        r"Only group size 128 supported",
        r"Asymmetric quantization not supported for num_bits",
        r"No quark compatible scheme was found",
        r"Only 4-bit and 8-bit symmetric quantization is supported",
    ),
)

config_rule.describe(
    "unsupported-format",
    """The release does not read this quantization method or layout.

    vLLM does not check AWQ's `version` or GPTQ's `checkpoint_format`, so it can misread such
    weights without an error.
    """,
    remedy="Convert it with `repack fix` if repack reads it. Otherwise use a release that does.",
    blame="target",
    symptoms=(
        r"Unknown quantization method: \w+",
        r"Unsupported packing_format: \w+",
        r"is deprecated and will be removed in future versions of vLLM",
    ),
)

config_rule.describe(
    "act-order",
    """The weights are in activation order, which the release does not support.

    With act-order, a stored index assigns columns to groups. vLLM dropped it after 0.29. Clearing
    the flag makes the checkpoint load and compute wrong numbers, unless the index is already in
    order. The order of `down_proj` can be folded exactly into `gate_proj` and `up_proj`; other
    modules must be stored as floats.
    """,
    remedy="Use vLLM 0.29, or `repack fix`, which may need --allow-lossy.",
    blame="target",
    symptoms=(
        r"activation ordering \(desc_act=True\) is no longer supported",
        r"actorder='\w+' has been removed",
    ),
)

config_rule.describe(
    "online-rotation",
    """vLLM cannot apply the checkpoint's rotations at run time.

    QuIP and SpinQuant's R4 multiply a module's inputs or outputs by a matrix as it runs. vLLM does
    that on one GPU only, and not for a module with a bias. Rotations that are folded into the
    weights, such as SpinQuant's R1 and R2, have no such limits.
    """,
    remedy="Serve it at TP 1, or quantize it again without rotations at run time.",
    blame="target",
    symptoms=(
        r"Online transforms with tensor parallelism is not supported",
        r"assert bias is None",
    ),
)

config_rule.describe(
    "sparsity-refused",
    """The release does not run sparse weights, or not in this form.

    vLLM dropped marlin-24 after 0.15.1 and 2:4 CUTLASS after 0.18.1. Since 0.22 it refuses any
    `sparsity_config` with targets, even if the weights are stored dense. The same values in a dense
    format run on the ordinary kernels.
    """,
    remedy="Store the same values in a dense format with `repack fix`.",
    blame="target",
    symptoms=(
        r"Sparsity support has been removed",
        r"Sparse24 models are no longer supported",
        r"compatible scheme was found.{0,900}marlin-24",
    ),
)

config_rule.describe(
    "old-layout",
    """The tensors are packed as older releases of compressed-tensors wrote them.

    Zero points used to be stored one to a byte, and 3-bit codes ten to a word. The config is the
    same for both layouts, so vLLM fails on a shape while loading.
    """,
    remedy="Repack the same values with `repack fix`.",
    symptoms=(r"assert .{0,30}\.shape == loaded_weight\.shape",),
)

config_rule.describe(
    "fp8-channel-scales",
    """FP8 weights have one scale for each channel, under a method that has none.

    `quant_method: fp8` knows scales per tensor and per block. Per-channel scales load only as
    compressed-tensors, shaped `[outputs, 1]`.
    """,
    remedy="Convert it to compressed-tensors with `repack fix`.",
    symptoms=(
        r"assert loaded_weight\.shape\[0\] == 1",
        r"assert .{0,30}\.shape == loaded_weight\.shape",
    ),
)

config_rule.describe(
    "mixed-fusion",
    """Modules that vLLM joins into one layer are not quantized alike.

    vLLM joins q, k and v; gate and up; and all the routed experts of a layer. It refuses a config
    that ignores only some parts. If the config targets only some, or gives them different schemes,
    it builds the whole layer one way and cannot load the other parts.
    """,
    remedy="Quantize the parts alike, or store them as floats with `repack fix --allow-lossy`.",
    symptoms=(
        r"Found different quantization schemes for the shards",
        r"Detected some but not all shards of",
        r"All MoE projections need to have same quantization scheme",
    ),
)

config_rule.describe(
    "misread-config",
    """vLLM reads the config's lists of modules otherwise than they were meant.

    It matches GPTQ's `dynamic` patterns against the names of fused layers, such as `qkv_proj` and
    `mlp.experts`. It notices float modules by itself only from 0.11, and only if the config has no
    list of modules. Before 0.20, a compressed-tensors config must target or ignore every linear
    module.

    Some classes know a module by another name than the stored one, so a list does not reach it.
    And the list that vLLM makes for AWQ, if it is given none, covers all that lies beside a bare
    parameter such as a delta net's `A_log`.
    """,
    remedy="Rewrite the config with `repack fix`.",
    symptoms=(r"Unable to find matching target for", r"Could not find quantization details for"),
)

config_rule.describe(
    "unquantizable-module",
    """A router, head or embedding is quantized, and the release builds it as floats.

    Most model classes never quantize the router of their experts. Heads and embeddings are
    quantized only under some methods and releases. The `in_proj` of a Mamba mixer with one group
    splits among ranks only as floats, or in eight bits with scales that are not in blocks.
    """,
    remedy="Store it as floats with `repack fix --allow-lossy`.",
    blame="target",
    symptoms=(
        r"(KeyError:|parameter named) '[\w.]{0,200}(\bgate|lm_head|embed_tokens)"
        r"\.(qweight|g_idx|weight_packed|weight_scale)",
    ),
)

config_rule.describe(
    "missing-setting",
    """The quantization config lacks something that vLLM needs, or lies where vLLM does not look.

    Other libraries assume defaults for `sym`, `desc_act`, `zero_point` and `activation_scheme`, and
    read `quantize_config.json`. vLLM needs them spelled out in config.json.
    """,
    remedy="Write a complete config with `repack fix`.",
    symptoms=(
        r"Config\w*' object has no attribute '(moe_layer_freq|scoring_func|hidden_act)'",
        r"object has no attribute 'full_attention_interval'",
        r"Cannot find any of \[.{0,60}\] in the model's quantization config",
    ),
)

config_rule.describe(
    "unsupported-architecture",
    """The release cannot build this model.

    It predates the architecture, ignores its `head_dim` or tied head, or has a config class that
    insists on a hidden size that the heads divide.
    """,
    remedy="Use a release that supports this model.",
    blame="target",
    symptoms=(
        r"Model architectures \[.{0,200}\] are not supported",
        r"hidden size \(\d+\) is not a multiple of the number of attention heads",
    ),
)

config_rule.describe(
    "unknown-kernel",
    """repack reads this format, but does not know what the engine does with it.

    The verdict is `incomplete` at best.
    """,
    "warning",
    remedy="Try the model on the engine itself.",
    blame="target",
)
