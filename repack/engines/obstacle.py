"""Something that stops, corrupts or slows a model on a target."""

from dataclasses import dataclass
from typing import Literal

from repack.model.needs import Need


@dataclass(frozen=True)
class Obstacle:
    code: str
    """The code of the rule that reports it."""

    message: str
    cures: tuple[Need, ...] = ()
    """Alternatives: any one of them gets past the obstacle."""

    modules: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
