"""The schemes that `plan` weighs, as compressed-tensors defines them."""

from typing import NamedTuple

from repack.checkpoint.json_file import Json
from repack.engines.readers.tables import PRESETS


class Candidate(NamedTuple):
    name: str
    preset: str
    format: str
    modifier: str = "QuantizationModifier"
    """The step of llm-compressor's that makes it."""

    group_size: int | None = None

    @property
    def group(self) -> Json:
        preset = PRESETS[self.preset]
        size = {"group_size": self.group_size} if self.group_size else {}
        return {"targets": ["Linear"], **preset, "weights": preset["weights"] | size}

    @property
    def needs_data(self) -> bool:
        activations = self.group.get("input_activations")
        return self.modifier != "QuantizationModifier" or bool(
            activations and activations["dynamic"] is not True
        )

    def quantization_config(self, ignore: list[str]) -> Json:
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": self.group | {"format": self.format}},
            "ignore": ignore,
        }


_GROUP_SIZES = (128, 64, 32)
CANDIDATES = (
    Candidate("FP8, per channel", "FP8_DYNAMIC", "float-quantized"),
    Candidate("FP8, blocks of 128", "FP8_BLOCK", "float-quantized"),
    *(
        Candidate(f"W8A16, groups of {n}", "W8A16", "pack-quantized", group_size=n)
        for n in _GROUP_SIZES
    ),
    Candidate("W8A8, per channel", "W8A8", "int-quantized", "GPTQModifier"),
    Candidate("NVFP4", "NVFP4", "nvfp4-pack-quantized"),
    *(
        Candidate(f"W4A16, groups of {n}", "W4A16", "pack-quantized", "GPTQModifier", n)
        for n in _GROUP_SIZES
    ),
    Candidate("NVFP4A16", "NVFP4A16", "nvfp4-pack-quantized"),
    Candidate("MXFP4A16", "MXFP4A16", "mxfp4-pack-quantized"),
)
"""In the order in which they are preferred: 8 bits before 4, and then the faster."""
