"""What can be wrong with a checkpoint, for whom, and what that means on a target."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import Literal, NamedTuple

from repack.engines.features import Span
from repack.engines.target import Target
from repack.model.needs import Need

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
    """A program that loads checkpoints. An engine can be narrowed to some releases or GPUs."""

    name: str
    releases: Span = Span()
    capabilities: tuple[int, ...] | None = None

    def includes(self, target: Target) -> bool:
        capability = target.gpu.capability if target.gpu else None
        has_gpu = self.capabilities is None or capability in self.capabilities
        return self.name == VLLM.name and target.release.has(self.releases) and has_gpu


VLLM = Reader("vLLM")
TRANSFORMERS = Reader("transformers")
OTHER_LOADERS = Reader("other loaders")
SPECULATIVE_DECODING = Reader("speculative decoding")
EVERY_READER = (VLLM, TRANSFORMERS, OTHER_LOADERS)


def vllm(releases: Span) -> tuple[Reader, ...]:
    return (VLLM._replace(releases=releases),)


@dataclass(frozen=True)
class Problem:
    consequence: Consequence
    message: str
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

    example: str = ""
    """A sentence about the first instance, without its full stop. The message follows it."""

    instances: int = 1
    noun: str | None = None
    """What the instances are, if their number is worth telling."""

    def at(self, module: str, example: str, instances: int = 1) -> "Problem":
        """This problem, as found in one module, tensor or file."""
        return replace(self, modules=(module,), example=example, instances=instances)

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
