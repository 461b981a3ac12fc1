"""The problems that the scan looks for. `at` places one in the module where it was found."""

from repack.engines.problem import REFUSED, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.model.needs import DropKvScheme, OrderColumns, Relabel

_SHIFTED = "Kernels that read qzeros shift every weight by one step."

# Weights and files
NON_FINITE_WEIGHT = Problem(
    WRONG_NUMBERS,
    "Engines load it without an error, and it spreads to every output.",
    code="non-finite-weight",
    noun="non-finite value",
)
HUGE_WEIGHT = Problem(
    WRONG_NUMBERS, "No trained model has such a value.", code="huge-weight", noun="such value"
)
ALL_ZERO = Problem(
    WRONG_NUMBERS, "It passes nothing on, whatever its input.", code="all-zero-weight"
)
HOLE = Problem(
    WRONG_NUMBERS,
    "The weights that were there are lost, and engines load the zeros as they are.",
    code="zero-filled",
)
ZERO_STRETCH = Problem(
    SUSPICIOUS,
    "That is what an unfinished write leaves, and it is not padding.",
    code="zero-filled",
)
ERASED = Problem(
    WRONG_NUMBERS, "No trained weight repeats one code for that long.", code="ones-filled"
)
WIDE_CODE = Problem(
    WRONG_NUMBERS, "That does not fit the config's num_bits.", code="code-out-of-range"
)
CHECKSUM = Problem(WRONG_NUMBERS, "It has changed since it was uploaded.", code="checksum-mismatch")
STORED_SHAPE = Problem(
    REFUSED, "compressed-tensors would unpack it to the wrong size.", code="stored-shape"
)

# Scales
NON_FINITE_SCALE = Problem(
    WRONG_NUMBERS,
    "Engines load it without an error, and every output becomes NaN.",
    code="non-finite-scale",
    noun="such scale",
)
ZERO_SCALE = Problem(
    WRONG_NUMBERS, "The weights that it covers are lost.", code="zero-scale", noun="such scale"
)
UNDERFLOWED_SCALE = Problem(
    SUSPICIOUS,
    "That is harmless only if the weights were too small for the scale's dtype.",
    code="zero-scale",
    noun="such scale",
)
NEGATIVE_SCALE = Problem(
    SUSPICIOUS,
    "Kernels for this scheme expect positive scales.",
    code="negative-scale",
    noun="negative scale",
)
OUTLYING_SCALE = Problem(
    SUSPICIOUS, "Trained weights rarely look like that.", code="implausible-scale"
)
BAD_ACTIVATION_SCALE = Problem(
    WRONG_NUMBERS,
    "The module's inputs are divided by it.",
    code="activation-scale",
    noun="such scale",
)
ODD_ACTIVATION_SCALE = Problem(
    SUSPICIOUS,
    "It looks like memory that calibration never wrote.",
    code="activation-scale",
    noun="such scale",
)
BAD_KV_SCALE = Problem(
    WRONG_NUMBERS,
    "Keys and values are divided by it on their way into an FP8 cache.",
    code="kv-scale",
    noun="such scale",
    needs=(DropKvScheme(),),
)

# Zero points and group indices
V2_ZEROS = Problem(
    WRONG_NUMBERS, f"That is GPTQ v2, and the config says v1. {_SHIFTED}", code="zero-point-version"
)
V1_ZEROS = Problem(
    WRONG_NUMBERS, f"That is GPTQ v1, and the config says v2. {_SHIFTED}", code="zero-point-version"
)
ASYMMETRIC_ZEROS = Problem(
    WRONG_NUMBERS,
    "The config says that there are none, so engines ignore them.",
    code="zero-points-not-symmetric",
    noun="such zero point",
)
STRAY_ZEROS = Problem(
    WRONG_NUMBERS,
    "The tensor is damaged.",
    code="zero-points-not-symmetric",
    noun="such zero point",
    remedy="Download the checkpoint again.",
)
CLOBBERED_ZEROS = Problem(
    WRONG_NUMBERS,
    "AutoGPTQ wrote a zero point of 0 over its neighbours, and they are lost.",
    code="zero-point-wrap",
    noun="such field",
)
AMBIGUOUS_ZEROS = Problem(
    WRONG_NUMBERS, "The weights cannot be decoded for sure.", code="zero-point-wrap"
)
WRAPPED_ZEROS = Problem(
    WRONG_NUMBERS,
    "It stands for a zero point of 0, which kernels decode in different ways.",
    code="zero-point-wrap",
    noun="such field",
    remedy="Convert it with `repack fix --format compressed-tensors`, which is exact.",
)
BAD_GROUP_INDEX = Problem(
    WRONG_NUMBERS, "Those inputs get the wrong scales.", code="group-index-damaged"
)
UNDECLARED_ORDER = Problem(
    WRONG_NUMBERS,
    "The config has desc_act: false, so the engine drops g_idx without an error.",
    code="act-order-label",
)
UNUSED_ORDER = Problem(
    SUSPICIOUS,
    "The config declares act-order, and no module uses it.",
    code="act-order-label",
    needs=(OrderColumns(),),
)

# Sparsity
NOT_TWO_OF_FOUR = Problem(
    WRONG_NUMBERS,
    "The config declares 2:4, and sparse kernels drop the excess without an error.",
    code="not-two-of-four",
    noun="such block",
    needs=(Relabel(),),
)
BAD_MASK = Problem(
    WRONG_NUMBERS,
    "The values that follow land in the wrong columns.",
    code="bitmask-damaged",
    noun="fault",
)
BAD_METADATA = Problem(
    WRONG_NUMBERS,
    "It must name two different columns, in order.",
    code="marlin24-metadata",
    noun="invalid nibble",
)
DROPPED_PEAKS = Problem(
    SUSPICIOUS,
    "The 2:4 writer of compressed-tensors stored 0 in place of each -128.",
    code="dropped-int8-minimum",
    noun="such row",
)
