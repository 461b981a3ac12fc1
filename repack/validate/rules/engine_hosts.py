"""GPUs, dtypes and flags that refuse a model or slow it down."""

from repack.validate.subject import config_rule

config_rule.describe(
    "gpu-too-old",
    """The scheme needs a newer GPU.

    Since vLLM 0.22, every quantized scheme needs sm_75 (T4) or newer. Before 0.14, Marlin needs
    sm_80 (A100). Some methods ask for more than their kernels do: Quark's FP8 needs sm_89 (L4),
    and the same weights as compressed-tensors do not.
    """,
    remedy="Use a newer GPU or an older release, or `repack fix --format dense`.",
    blame="target",
    symptoms=(
        r"SGLang only supports sm75 and above",
        r"not supported for (.{0,6})the current GPU",
        r"Marlin does not support weight_bits = \w+\. Only types = \[\]",
        r"Failed to find a kernel that can implement the MXFP4",
        r"Marlin FP4 not available",
        r"No \w+ MoE backend supports",
        r"no kernel image is available",
    ),
)

config_rule.describe(
    "dtype-refused",
    """The model, the method or the GPU does not run in this dtype.

    Gemma 2 and 3 are refused in float16, where they overflow. bfloat16 needs sm_80 (A100).
    Quantized kernels do not take float32. Marlin takes MXFP4 and MXFP8 in bfloat16 only, and the
    plain GPTQ and AWQ kernels of older releases take float16 only.
    """,
    remedy="Choose another --dtype.",
    blame="target",
    symptoms=(
        r"MXFP4 Marlin requires BF16",
        r"The model type '\w+' does not support float16",
        r"Bfloat16 is only supported on GPUs with compute capability",
        r"torch\.\w+ is not supported for quantization method",
        r"No valid attention backend found.{0,200}float32",
        r"can implement the WNA16 linear layer",
        r"`a` must be float16 or bfloat16",
    ),
)

config_rule.describe(
    "flag-conflict",
    """A flag does not suit the model.

    `--quantization` must name the checkpoint's own method, or `fp8` for a checkpoint that is not
    quantized. Expert parallelism needs experts.
    """,
    remedy="Leave the flag out.",
    blame="target",
    symptoms=(
        r"does not match the quantization method specified in the .quantization. argument",
        r"Number of experts in the model must be greater than 0",
        r"Cannot find the config file for \w+",
    ),
)

config_rule.describe(
    "fp8-at-load",
    """vLLM 0.5.4 cannot quantize to FP8 while loading on a GPU without FP8 hardware.

    On Ampere it uses Marlin, which wants one scale for each channel, and hands it one for each
    tensor. Checkpoints that are stored in FP8 are not affected.
    """,
    remedy="Use vLLM 0.5.5 or later, a GPU from sm_89 on, or a checkpoint stored in FP8.",
    blame="target",
    symptoms=(r"shape '\[-1, 32\]' is invalid for input of size 1\b",),
)

config_rule.describe(
    "slow-kernel",
    """A layer gets a slower kernel than its scheme could have.

    vLLM takes the first kernel in its order of preference that accepts the GPU, the group size and
    the layer's shape on one rank. The results are still right.
    """,
    "warning",
    remedy="This costs only speed. `repack inspect` shows the kernels on other targets.",
    blame="target",
    symptoms=(
        r"is not supported by \w*Marlin\w*\. Falling back",
        r"does not have native support for FP[48] computation",
        r"quantization is not fully optimized yet",
    ),
)

config_rule.describe(
    "slow-prefill",
    """GPTQ is so slow on Pascal GPUs that long prompts time out.

    The kernel computes in float16, which cards such as the P40 barely support. Short prompts work,
    and long ones outlast the engine's watchdog. Unquantized weights are not affected.
    """,
    "warning",
    remedy="Raise VLLM_ENGINE_ITERATION_TIMEOUT_S, or use `repack fix --format dense`.",
    blame="target",
    symptoms=(
        r"asyncio\.(exceptions\.)?TimeoutError",
        r"Engine iteration timed out",
    ),
)

config_rule.describe(
    "flashinfer-head-size",
    """FlashInfer before 0.1.1 fails on heads of 256 on GPUs with little shared memory.

    vLLM 0.5.1 to 0.5.3 need FlashInfer for Gemma 2. On sm_86 and sm_89, inputs of one or two tokens
    then fail for the 2B and 9B models. The checkpoint is not at fault.
    """,
    "warning",
    remedy="Install FlashInfer 0.1.1 or later.",
    blame="target",
    symptoms=(r"Unsupported max_frags_z: \d+",),
)

config_rule.describe(
    "gpu-too-new",
    """The release has no kernels for this GPU.

    Builds of vLLM before 0.8 stop at sm_90 (H100), and so do the builds of PyTorch that they pin.
    """,
    remedy="Use a newer release.",
    blame="target",
    symptoms=(r"sm_1\d\d is not compatible with the current PyTorch installation",),
)

config_rule.describe(
    "kv-cache-refused",
    """The checkpoint asks for a quantized KV cache that the target cannot run.

    A `kv_cache_scheme` switches vLLM to an FP8 cache. Without FP8 hardware only FlashInfer can read
    one, and it takes few head sizes. Integer caches are not supported at all.
    """,
    remedy="Serve with --kv-cache-dtype set to the model's dtype, or `repack fix --allow-lossy`.",
    blame="target",
    symptoms=(
        r"FP8 KV cache is not supported by the \w+ attention backend",
        r"Currently supported kv cache quantization is",
        r"compressed-tensors KV cache",
    ),
)

config_rule.describe(
    "expert-zero-points",
    """vLLM's fallback for AWQ experts cannot load their zero points.

    Experts whose shape or group size Marlin declines go to another loader. Under expert parallelism
    it places zero points by each expert's number in the whole model, though a rank holds only some
    of the experts. With `zero_point: false` it has no place for them at all. Nor does it pad them
    where Kimi Linear's class pads a rank's part of an expert to 256.
    """,
    remedy="Convert it with `repack fix`.",
    blame="target",
    symptoms=(r"in moe_wna16_weight_loader", r"has no parameter 'w(13|2)_qzeros'"),
)
