"""The MLPs of a vision tower, which are padded only if their width is what stops the engine."""

import re

from repack.checkpoint.json_file import Json
from repack.formats.spec import Matrix
from repack.rewrite.transforms.axis_map import AxisMap

_MLP = re.compile(
    r"(.*\.)?vis(ual|ion_tower)\.(.*\.)?(\d+|head)\.(mlp|feed_forward)\.(?P<last>\w+)"
)
_NARROWING = ("down_proj", "fc2", "linear_fc2")


def tower_width(config: Json) -> int:
    width: int = config["vision_config"]["intermediate_size"]
    return width


def tower_maps(module: str, shape: Matrix, width: int) -> tuple[AxisMap, AxisMap]:
    """The maps of a module's rows and columns, for tower MLPs of `width`. 0 keeps them."""
    rows, columns = shape
    if width and (match := _MLP.fullmatch(module)):
        rows, columns = (rows, width) if match["last"] in _NARROWING else (width, columns)
    return AxisMap.extended(shape[0], rows), AxisMap.extended(shape[1], columns)
