"""What the oracle notes about the layers that an engine built."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

TOWERS = re.compile("vis(ual|ion)|projector|audio_tower")


class LayerNotes:
    """The kernel of each kind of layer, and the shapes that the engine accepts and gets wrong."""

    def __init__(self) -> None:
        self._kernels: dict[str, set[str]] = defaultdict(set)
        self._misfits: dict[str, str] = {}

    def kernel(self, layer: str, kernel: str, *, is_routed: bool) -> None:
        role = "experts" if is_routed else layer.rpartition(".")[2].removesuffix("_proj")
        role = f"shared_{role}" if "shared_expert" in layer else role
        self._kernels["tower" if TOWERS.search(layer) else role].add(kernel)

    def inputs(self, layer: str, widths: Iterable[int], group_size: int) -> None:
        for width in widths:
            if group_size > 0 and width % group_size:
                self._misfits[layer] = f"{width} inputs cut a group of {group_size}"

    def outputs(self, layer: str, parts: Sequence[int], block_rows: int, *, is_cut: bool) -> None:
        for rows in parts if is_cut else parts[:-1]:
            if rows % block_rows:
                self._misfits[layer] = f"{rows} outputs cut a block of {block_rows}"

    def to_dict(self) -> dict[str, Any]:
        kernels = {role: sorted(names) for role, names in self._kernels.items()}
        return {"kernels": kernels, "misfits": self._misfits}


def first_attribute(name: str, *holders: object) -> Any:
    """Each quantization method keeps its settings in another place."""
    return next(filter(None, (getattr(holder, name, None) for holder in holders)), None)


def is_gpt_oss_layer(layer: object) -> bool:
    """Engines pad those experts with zeros, which may be all that the last rank holds."""
    return type(getattr(layer, "quant_method", None)).__name__.endswith("Mxfp4MoEMethod")
