"""What the scan saw, for the value rules to judge."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from repack import wording
from repack.model.model import Model
from repack.model.needs import Need
from repack.validate.finding import Severity
from repack.validate.modules import others
from repack.validate.rule import Hit, RuleSet


class Fault(Enum):
    NON_FINITE_WEIGHT = auto()
    NON_FINITE_SCALE = auto()
    ZERO_SCALE = auto()
    UNDERFLOWED_SCALE = auto()
    NEGATIVE_SCALE = auto()
    HUGE_WEIGHT = auto()
    OUTLYING_SCALE = auto()
    BAD_ACTIVATION_SCALE = auto()
    ODD_ACTIVATION_SCALE = auto()
    BAD_KV_SCALE = auto()
    ALL_ZERO = auto()
    HOLE = auto()
    ERASED = auto()
    ZERO_STRETCH = auto()
    V2_ZEROS = auto()
    V1_ZEROS = auto()
    ASYMMETRIC_ZEROS = auto()
    STRAY_ZEROS = auto()
    WRAPPED_ZEROS = auto()
    CLOBBERED_ZEROS = auto()
    AMBIGUOUS_ZEROS = auto()
    BAD_GROUP_INDEX = auto()
    UNDECLARED_ORDER = auto()
    UNUSED_ORDER = auto()
    STORED_SHAPE = auto()
    WIDE_CODE = auto()
    NOT_TWO_OF_FOUR = auto()
    BAD_MASK = auto()
    BAD_METADATA = auto()
    DROPPED_PEAKS = auto()
    CHECKSUM = auto()


class Defect(NamedTuple):
    fault: Fault
    name: str
    """The module, or the tensor or file if it belongs to none."""

    detail: str
    """A sentence about the first instance, without its full stop."""

    instances: int = 1


class Scales(NamedTuple):
    """The magnitudes of a module's scales, with any global scale applied."""

    least: float
    most: float
    global_scale: float | None = None


@dataclass
class Survey:
    model: Model
    base: Model | None = None
    defects: dict[Fault, list[Defect]] = field(default_factory=lambda: defaultdict(list))
    scales: dict[str, Scales] = field(default_factory=dict)

    def record(self, defects: Iterable[Defect]) -> None:
        for defect in defects:
            self.defects[defect.fault].append(defect)

    def names(self, fault: Fault) -> list[str]:
        return list(dict.fromkeys(defect.name for defect in self.defects[fault]))

    def hits(
        self,
        fault: Fault,
        noun: str | None,
        consequence: str,
        needs: tuple[Need, ...] = (),
        severity: Severity | None = None,
    ) -> list[Hit]:
        """One hit for all instances of a fault, if it has any. `noun` says what they are."""
        if not (defects := self.defects[fault]):
            return []
        names, total = self.names(fault), sum(defect.instances for defect in defects)
        extent = others(names)
        if noun and total > 1:
            extent = f", the first of {wording.count(total, noun)}"
        return [Hit(f"{defects[0].detail}{extent}. {consequence}", names, needs, severity)]


value_rule = RuleSet[Survey]("weights")
"""Rules that judge the stored values."""
