"""The short names that reports give to the engines' kernel classes."""

import re
from functools import cache

UNQUANTIZED = "unquantized"
METHOD_NAMES = ("FP8", "FP4")
"""For methods that pick their kernel at each forward pass."""

_NAMES = {
    "unquantized": UNQUANTIZED,
    "flashinfer|trtllm": "FlashInfer",
    "deep_?gemm": "DeepGEMM",
    "cutlass|^CompressedTensorsW8A8Int8$": "CUTLASS",
    "machete": "Machete",
    "marlin|^CompressedTensors(WNA16|W8A16Fp8|W4A16\\w+)$|^AWQMoEScheme": "Marlin",
    "humming": "Humming",
    "triton": "Triton",
    "allspark": "AllSpark",
    "exllama|^GPTQLinearMethod$": "Exllama",
    "conch": "Conch",
    "rdna": "RDNA",
    "emulation": "emulation",
    "torch": "PyTorch",
    "rocm": "ROCm",
    "awq": "AWQ",
    **{name: name for name in METHOD_NAMES},
}


@cache
def short_name(kernel_class: str) -> str:
    names = (name for pattern, name in _NAMES.items() if re.search(pattern, kernel_class, re.I))
    return next(names, kernel_class)
