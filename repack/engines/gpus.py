"""NVIDIA GPUs, by the names that people type."""

import difflib
import re
import subprocess
from dataclasses import dataclass, replace

from repack import wording
from repack.errors import UsageError

GIB = 1 << 30
CAPABILITIES = (60, 61, 70, 75, 80, 86, 89, 90, 100, 120)
"""One compute capability for each generation that vLLM tells apart."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """The compute capability, as in `sm_80`."""

    memory: int | None = None

    def __str__(self) -> str:
        return self.name


# A card sold in several sizes has its commonest. `a100-40gb` names another.
_CARDS = {
    60: {"P100": 16},
    61: {"P4": 8, "P40": 24, "GTX 1080 Ti": 11},
    70: {"V100": 32},
    75: {"T4": 16, "RTX 2080 Ti": 11},
    80: {"A30": 24, "A100": 80, "A800": 80},
    86: {
        "A2": 16,
        "A10": 24,
        "A10G": 24,
        "A16": 16,
        "A40": 48,
        "A4000": 16,
        "A5000": 24,
        "A6000": 48,
        "RTX 3060": 12,
        "RTX 3070": 8,
        "RTX 3080": 10,
        "RTX 3090": 24,
        "RTX 3090 Ti": 24,
    },
    89: {
        "L4": 24,
        "L20": 48,
        "L40": 48,
        "L40S": 48,
        "RTX 6000 Ada": 48,
        "RTX 4060": 8,
        "RTX 4060 Ti": 16,
        "RTX 4070": 12,
        "RTX 4080": 16,
        "RTX 4090": 24,
    },
    90: {"H20": 96, "H100": 80, "H200": 141, "H800": 80, "GH200": 96},
    100: {"B200": 180, "GB200": 186},
    103: {"B300": 288},
    120: {"RTX 5070": 12, "RTX 5080": 16, "RTX 5090": 32, "RTX PRO 6000": 96},
}
GPUS = tuple(
    Gpu(name, capability, memory * GIB)
    for capability, cards in _CARDS.items()
    for name, memory in cards.items()
)
_OTHER_CAPABILITIES = (62, 72, 87, 101, 103, 110, 121)
_EXAMPLES = {
    60: "P100",
    61: "P40",
    70: "V100",
    75: "T4",
    80: "A100",
    86: "A10",
    89: "L4",
    90: "H100",
    100: "B200",
    120: "RTX 5090",
}

_MEMORY = re.compile(r"[\s_-](\d{1,3})\s?gi?b?\b")
_FILLER = re.compile(r"nvidia|geforce|tesla|[rg]tx|sxm\d?|pcie|nvl|hbm\de?|generation|[\s_-]")
_CAPABILITY = re.compile(r"sm[\s_-]?(\d{1,2})\.?(\d)[af]?")


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())


_BY_KEY = {_key(gpu.name): gpu for gpu in GPUS}


def find_gpu(name: str) -> Gpu:
    """The GPU called `name`: a card, `sm_80`, or `auto` for this machine's first."""
    typed = str(name).strip().lower()
    if typed == "auto":
        return _local_gpu()
    if match := _CAPABILITY.fullmatch(typed):
        capability = int(match[1] + match[2])
        if capability not in (*CAPABILITIES, *_OTHER_CAPABILITIES):
            known = wording.listing(map(generation, CAPABILITIES), most=len(CAPABILITIES))
            raise UsageError(f"--gpu: {name!r} is not a compute capability of vLLM's: {known}")
        return Gpu(f"sm_{capability}", capability)

    key = _key(_MEMORY.sub("", typed))
    if key not in _BY_KEY:
        near = [_BY_KEY[match] for match in difflib.get_close_matches(key[:40], _BY_KEY, 4, 0.5)]
        hint = f"Did you mean {wording.listing(near, 'or')}? " if near else ""
        raise UsageError(
            f"--gpu: unknown GPU {name!r:.60}. {hint}"
            "Any card can be named by its compute capability, such as sm_80."
        )
    gpu, memory = _BY_KEY[key], _MEMORY.search(typed)
    if memory and int(memory[1]) * GIB != gpu.memory:
        return replace(gpu, name=f"{gpu.name} {memory[1]}GB", memory=int(memory[1]) * GIB)
    return gpu


def generation(capability: int) -> str:
    """A compute capability with a well-known card of it, such as `sm_80 (A100)`."""
    return f"sm_{capability} ({_EXAMPLES[capability]})"


def _local_gpu() -> Gpu:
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
        gpu = Gpu(name.removeprefix("NVIDIA "), round(float(capability) * 10), int(mebibytes) << 20)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        raise UsageError("--gpu auto: nvidia-smi reports no GPU here. Name one instead.") from None
    # The name must lead back to the same GPU when a report repeats it in a command.
    known = _BY_KEY.get(_key(_MEMORY.sub("", name.lower())))
    return replace(gpu, name=known.name if known else f"sm_{gpu.capability}")
