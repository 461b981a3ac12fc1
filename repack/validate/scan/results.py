"""What the scan saw, for the value rules to judge."""

from dataclasses import dataclass, field

from msgspec import Struct

from repack.engines.problem import Problem
from repack.model.model import Model
from repack.validate.rule import RuleSet
from repack.validate.subject import Subject

ACTIVATION_SCALE_RANGE = (1e-9, 1e9)


class ModuleStatistics(Struct, frozen=True, gc=False):
    scale_max: float | None = None
    sparsity: float | None = None
    """The share of weights that are zero, for a module that is declared sparse."""


class Scales(Struct, frozen=True, gc=False):
    """A module's weight scales, with any global scale applied."""

    largest: float
    least_peak: float
    """The largest weight under the smallest scale. 0 if too few to be clear of outliers."""

    peak: float
    """The largest weight that any of them can give."""

    global_factor: float | None = None
    """What NVFP4's global scale multiplies by."""

    input_scale: float | None = None
    """The calibrated scale of its inputs, as it is stored."""


@dataclass
class ScanResults:
    subject: Subject
    problems: list[Problem] = field(default_factory=list)
    """One for each cause. Those that no rule takes are reported as they are."""

    scales: dict[str, Scales] = field(default_factory=dict)
    first_bytes: dict[str, bytes] = field(default_factory=dict)
    """Of each module's codes, where they were read."""

    @property
    def model(self) -> Model:
        return self.subject.model

    def take(self, kind: Problem) -> Problem | None:
        """Hands a problem over to a rule that has more to say of it, such as its repair."""
        found = next((each for each in self.problems if each.cause == kind.cause), None)
        if found:
            self.problems.remove(found)
        return found


value_rule = RuleSet[ScanResults]("weights")
"""Rules that judge the stored values."""
