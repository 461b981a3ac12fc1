"""Where the engines' code for one `quant_method` differs from their code for the others.

A method that has no row here gets its formats' usual kernels in the releases whose profile has it,
and no verdict in the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from repack.checkpoint.json_file import Json
from repack.engines import features
from repack.engines.features import ALWAYS, NO_RELEASE, Span
from repack.formats.methods.fp8 import Fp8Method
from repack.formats.methods.method import Method

AT_LOAD = Fp8Method({})
"""What `--quantization fp8` makes of an unquantized model."""


@dataclass(frozen=True)
class Handling:
    name: str
    is_known: bool = True

    # Reading the config
    layouts: Mapping[str, Span] = field(default_factory=dict)
    """The releases that read each unusual layout. The others do not look at the setting."""

    needed_settings: Json = field(default_factory=dict)
    """Keys that the producer does without, with values that change nothing."""

    accepted_words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    side_file_algorithms: tuple[str, ...] = ()
    """For these the side file is read with no flag. Otherwise it needs `--quantization`."""

    lists_experts_whole: bool = False
    """The list of modules is asked about a layer's experts as one, by their fused name."""

    overrides_experts_whole: Span = NO_RELEASE
    """So are the settings of single modules. What they say of each expert is not read."""

    infers_floats: bool = False
    """With no list, it ignores what is stored as floats. GPTQ lists what is stored as codes."""

    ignores_by_path: Span = NO_RELEASE
    """An entry of the ignore list also covers the modules below it."""

    searches_top_files_only: bool = False
    """It finds the quantized modules in the headers at the top of the folder."""

    # Building layers
    quantized_head: Span = features.GPTQ_HEAD
    quantizes_tied_head: bool = False
    fused_experts: Span = ALWAYS
    spared_names: tuple[str, ...] = ()
    """A layer with one of these in its name is built as floats, whatever the config says."""

    stacked_in: tuple[str, ...] = ()
    """Of the families with their own loader for stacked experts, those where it knows this."""

    has_own_classes: bool = False
    """It stores another method's format, and reaches the kernels by other code."""

    plain_kernel_needs_float16: bool = False
    skips_block_check: Span = NO_RELEASE
    """It does not look at where the parts of a fused layer end."""

    refines_expert_blocks: Span = features.REFINES_EXPERT_BLOCKS
    has_fp8_schemes: bool = False
    """FP8 goes to a class for each pairing of weights and activations, and not to one for all."""

    # SGLang's
    builds_ignored_experts: bool = False
    experts_fall_back_to_triton: bool = False
    builds_mxfp8_as_blocks: bool = False


_ROWS = (
    Handling("dense"),
    Handling(
        "compressed-tensors",
        quantized_head=features.CT_HEAD,
        fused_experts=features.CT_EXPERTS,
        refines_expert_blocks=NO_RELEASE,
        has_fp8_schemes=True,
    ),
    Handling(
        "gptq",
        layouts={"marlin": features.GPTQ_MARLIN_LAYOUT, "marlin_24": features.MARLIN_24},
        searches_top_files_only=True,
        fused_experts=features.GPTQ_EXPERTS,
        plain_kernel_needs_float16=True,
        builds_ignored_experts=True,
    ),
    Handling(
        "awq",
        layouts=dict.fromkeys(
            ("gemv", "gemv_fast", "llm-awq", "marlin", "exllama", "ipex"), NO_RELEASE
        ),
        lists_experts_whole=True,
        infers_floats=True,
        fused_experts=features.AWQ_EXPERTS,
        plain_kernel_needs_float16=True,
        experts_fall_back_to_triton=True,
    ),
    Handling(
        "fp8",
        ignores_by_path=features.SGLANG_ONLY,
        quantized_head=NO_RELEASE,
        stacked_in=("qwen3_vl_moe",),
        skips_block_check=features.FP8_SKIPS_BLOCK_CHECK,
    ),
    Handling(
        "modelopt",
        side_file_algorithms=(
            *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8"),
            *("NVFP4", "INT8_PB_WO", "MIXED_PRECISION"),
        ),
        quantizes_tied_head=True,
        spared_names=("vision_tower", "vision_model", "vit_large_projector"),
        stacked_in=("llama4",),
        has_own_classes=True,
        builds_mxfp8_as_blocks=True,
    ),
    Handling(
        "auto-round",
        overrides_experts_whole=features.AUTO_ROUND_EXPERTS_AS_ONE,
        accepted_words={"data_type": ("int", "fp", "mx_fp")},
        has_own_classes=True,
        experts_fall_back_to_triton=True,
    ),
    Handling(
        "quark",
        needed_settings={"exclude": [], "layer_quant_config": {}, "layer_type_quant_config": {}},
        stacked_in=("gpt_oss",),
    ),
    Handling("mxfp4", stacked_in=("gpt_oss",)),
)
_BY_NAME = {row.name: row for row in _ROWS}


def handling_of(method: Method) -> Handling:
    return _BY_NAME.get(method.name) or Handling(method.name, is_known=False)
