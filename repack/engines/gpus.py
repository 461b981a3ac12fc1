"""GPUs, by the names that people type."""

import re
from dataclasses import dataclass, replace
from math import isclose

from repack import wording
from repack.engines.chips import CHIPS, GENERATIONS, Chip
from repack.errors import UsageError

GIB = 1 << 30


@dataclass(frozen=True)
class Gpu:
    name: str
    chip: Chip
    memory: int | None = None

    @property
    def capability(self) -> int:
        return self.chip.capability

    def __str__(self) -> str:
        return self.name


# In MiB, as the driver shows them with the default ECC setting. A card sold in several sizes has
# its commonest, and `a100-40gb` names another.
_CARDS = {
    "sm_60": {"P100": 16_384},
    "sm_61": {"P4": 7_680, "P40": 23_040, "GTX 1080 Ti": 11_264},
    "sm_70": {"V100": 32_768},
    "sm_75": {"T4": 15_360, "RTX 2080 Ti": 11_264},
    "sm_80": {"A30": 24_576, "A100": 81_920, "A800": 81_920},
    "sm_86": {
        "A2": 15_356,
        "A10": 23_028,
        "A10G": 23_028,
        "A16": 15_356,
        "A40": 46_068,
        "A4000": 16_376,
        "A5000": 24_564,
        "A6000": 49_140,
        "RTX 3060": 12_288,
        "RTX 3070": 8_192,
        "RTX 3080": 10_240,
        "RTX 3090": 24_576,
        "RTX 3090 Ti": 24_564,
    },
    "sm_89": {
        "L4": 23_034,
        "L20": 46_068,
        "L40": 46_068,
        "L40S": 46_068,
        "RTX 6000 Ada": 49_140,
        "RTX 4060": 8_188,
        "RTX 4060 Ti": 16_380,
        "RTX 4070": 12_282,
        "RTX 4080": 16_376,
        "RTX 4090": 24_564,
    },
    "sm_90": {
        "H20": 97_871,
        "H100": 81_559,
        "H100 NVL": 95_830,
        "H200": 143_771,
        "H200 NVL": 143_771,
        "H800": 81_559,
        "GH200": 97_871,
    },
    "sm_100": {"B200": 183_359, "GB200": 189_471},
    "sm_103": {"B300": 275_040},
    "sm_120": {"RTX 5070": 12_227, "RTX 5080": 16_303, "RTX 5090": 32_607, "RTX PRO 6000": 97_887},
    "gfx942": {"MI300X": 196_592, "MI325X": 262_128},
    "gfx950": {"MI350X": 294_896, "MI355X": 294_896},
    "gfx1100": {"RX 7900 XT": 20_464, "RX 7900 XTX": 24_560, "W7800": 32_752, "W7900": 49_136},
}
GPUS = tuple(
    Gpu(name, CHIPS[chip], mebibytes << 20)
    for chip, cards in _CARDS.items()
    for name, mebibytes in cards.items()
)
_SAME_SIZE = 0.08
"""ECC and rounding put a card's real size this far from the one that it is sold as."""

_ALIASES = {"rdna3": "gfx1100"}
_MEMORY = re.compile(r"[\s_-](\d{1,3})\s?gi?b?\b")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|radeon(\spro)?|[rg]tx|rx|sxm\d?|pcie|hbm\de?|generation"
    r"|[\s_-]"
)
_CAPABILITY = re.compile(r"sm[\s_-]?(\d{1,2})\.?(\d)[af]?")


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())


_BY_KEY = {_key(gpu.name): gpu for gpu in GPUS}


def find_gpu(name: str) -> Gpu:
    """The GPU called `name`: a card, `sm_80`, `gfx942`, or `auto` for this machine's first."""
    typed = str(name).strip().lower()
    if typed == "auto":
        return _local_gpu()
    if match := _CAPABILITY.fullmatch(typed):
        typed = f"sm_{match[1]}{match[2]}"
    if chip := CHIPS.get(_ALIASES.get(_key(typed), typed)):
        return Gpu(chip.name, chip)
    if match or typed.startswith("gfx"):
        chips = GENERATIONS if match else [c for c in CHIPS.values() if c.platform == "ROCm"]
        known = wording.listing(chips, most=len(CHIPS))
        raise UsageError(f"--gpu: {name!r:.60} is not a chip that repack knows: {known}")

    if "," in typed:
        raise UsageError("--gpu takes one GPU. For several, repeat --target gpu=NAME.")
    key = _key(_MEMORY.sub("", typed))
    if key not in _BY_KEY:
        near = [_BY_KEY[match] for match in wording.close_matches(key, _BY_KEY, 4)]
        hint = f"Did you mean {wording.listing(near, 'or')}? " if near else ""
        raise UsageError(
            f"--gpu: unknown GPU {name!r:.60}. {hint}"
            "Any card can be named by its chip, such as sm_80 or gfx942."
        )
    gpu, memory = _BY_KEY[key], _MEMORY.search(typed)
    if memory and not isclose(int(memory[1]) * GIB, gpu.memory or 0, rel_tol=_SAME_SIZE):
        return replace(gpu, name=f"{gpu.name} {memory[1]}GB", memory=int(memory[1]) * GIB)
    return gpu


def _local_gpu() -> Gpu:
    import subprocess

    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total"]
    try:
        reply = subprocess.run(
            [*query, "--format=csv,noheader,nounits"],
            capture_output=True,
            text=True,
            check=True,
            timeout=30,
        )
        name, capability, mebibytes = reply.stdout.splitlines()[0].rsplit(",", 2)
        chip, memory = CHIPS[f"sm_{round(float(capability) * 10)}"], int(mebibytes) << 20
    except (OSError, subprocess.SubprocessError, LookupError, ValueError):
        raise UsageError("--gpu auto: nvidia-smi reports no GPU here. Name one instead.") from None
    # The name must lead back to the same GPU when a report repeats it in a command.
    known = _BY_KEY.get(_key(_MEMORY.sub("", name.lower())))
    return Gpu(known.name if known else chip.name, chip, memory)
