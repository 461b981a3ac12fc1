"""What can be wrong with a checkpoint, for whom, and what that means on a target."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import Literal, NamedTuple

from repack.engines.chips import Chip
from repack.engines.target import Target
from repack.model.needs import Need

_THE_ENGINE = re.compile(r"\b[Tt]he engine\b")

Severity = Literal["error", "warning"]
Blame = Literal["checkpoint", "target"]
Verdict = Literal["pass", "fail", "incomplete"]


class Consequence(StrEnum):
    REFUSED = "refused"
    WRONG_NUMBERS = "wrong numbers"
    SLOW = "slow"
    SUSPICIOUS = "suspicious"
    NOT_KNOWN = "not known"


REFUSED = Consequence.REFUSED
WRONG_NUMBERS = Consequence.WRONG_NUMBERS
SLOW = Consequence.SLOW
SUSPICIOUS = Consequence.SUSPICIOUS
NOT_KNOWN = Consequence.NOT_KNOWN


class Reader(NamedTuple):
    """A program that loads checkpoints. The engine can be narrowed to some chips."""

    name: str
    chips: tuple[Chip, ...] | None = None

    def includes(self, target: Target) -> bool:
        has_gpu = self.chips is None or bool(target.gpu and target.gpu.chip in self.chips)
        return self.name == ENGINE.name and has_gpu


ENGINE = Reader("the engine")
TRANSFORMERS = Reader("transformers")
OTHER_LOADERS = Reader("other loaders")
SPECULATIVE_DECODING = Reader("speculative decoding")
EVERY_READER = (ENGINE, TRANSFORMERS, OTHER_LOADERS)


@dataclass(frozen=True)
class Problem:
    consequence: Consequence
    message: str
    """Where it says "the engine", a report has the name of the target's."""

    modules: Sequence[str] = ()
    needs: tuple[Need, ...] = ()
    """The repair: `fix` must do all of this."""

    _: KW_ONLY
    code: str = ""
    """The rule that explains it. A rule's own check may leave that out."""

    readers: tuple[Reader, ...] = EVERY_READER
    cures: tuple[Need, ...] = ()
    """Alternatives for the planner to weigh: any one of them gets past the problem."""

    remedy: str | None = None
    blame: Blame | None = None
    """With `remedy`, where the rule's usual one does not apply."""

    keeps_inputs_wide: bool = False
    """The kernel leaves these modules' activations in 16 bits, whatever their scheme says."""

    example: str = ""
    """A sentence about the first instance, without its full stop. The message follows it."""

    instances: int = 1
    noun: str | None = None
    """What the instances are, if their number is worth telling."""

    def at(self, module: str, example: str, instances: int = 1) -> "Problem":
        """This problem, as found in one module, tensor or file."""
        return replace(self, modules=(module,), example=example, instances=instances)

    def told_for(self, target: Target) -> "Problem":
        return replace(self, message=_THE_ENGINE.sub(target.release.title, self.message))

    @property
    def cause(self) -> tuple[str, Consequence, str]:
        """Equal for all the instances of one problem."""
        return self.code, self.consequence, self.message

    def verdict(self, target: Target) -> Verdict:
        """The best verdict that a checkpoint with this problem can get on the target."""
        if not any(reader.includes(target) for reader in self.readers):
            return "pass"
        if self.consequence in (REFUSED, WRONG_NUMBERS):
            return "fail"
        return "incomplete" if self.consequence is NOT_KNOWN else "pass"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    order: tuple[Verdict, ...] = ("pass", "incomplete", "fail")
    return max(verdicts, key=order.index, default=order[0])


def merge(problems: Iterable[Problem]) -> list[Problem]:
    """One problem for each cause, with all the modules that it touches."""
    by_cause: dict[tuple[str, Consequence, str], list[Problem]] = {}
    for problem in problems:
        by_cause.setdefault(problem.cause, []).append(problem)
    return [alike[0] if len(alike) == 1 else _joined(alike) for alike in by_cause.values()]


def _joined(alike: list[Problem]) -> Problem:
    modules = dict.fromkeys(module for problem in alike for module in problem.modules)
    instances = sum(problem.instances for problem in alike)
    return replace(alike[0], modules=tuple(modules), instances=instances)
