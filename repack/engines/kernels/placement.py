"""One fused layer on one kind of GPU, and the problems that it meets on its way to a kernel."""

from dataclasses import dataclass, field
from math import gcd

from repack.engines import features
from repack.engines.features import Span
from repack.engines.gpus import generation
from repack.engines.problem import (
    REFUSED,
    SLOW,
    WRONG_NUMBERS,
    Consequence,
    Problem,
)
from repack.engines.sharding import Cut, Shard
from repack.engines.target import Target
from repack.formats.spec import Encoding, Scheme
from repack.model.needs import Convert, Need, Regroup

HOPPER = 90
MARLIN_GROUPS = (0, 32, 64, 128)
"""The group sizes that Marlin takes. 0 is one group for each channel."""

TO_COMPRESSED_TENSORS = Convert("compressed-tensors")
TO_DENSE = Convert("dense")


@dataclass(slots=True)
class Placement:
    target: Target
    capability: int
    dtype: str
    method: str
    encoding: Encoding
    shard: Shard | None
    """None if the layer's shape is unknown. Every limit on shapes is then taken as met."""

    problems: list[Problem] = field(default_factory=list)

    @property
    def scheme(self) -> Scheme:
        assert self.encoding.weights
        return self.encoding.weights

    @property
    def marlin_floor(self) -> int:
        return 75 if self.has(features.MARLIN_ON_TURING) else 80

    @property
    def prefers_humming(self) -> bool:
        return self.capability == HOPPER and self.has(features.HUMMING_FIRST_ON_HOPPER)

    @property
    def marlin_or_humming(self) -> str:
        return "Humming" if self.prefers_humming else "Marlin"

    @property
    def splits_inputs(self) -> bool:
        return self.shard is not None and self.shard.inputs.ranks > 1

    @property
    def wrong_scales(self) -> str:
        return f"{self.target.release} loads this without an error and applies the wrong scales."

    def has(self, span: Span) -> bool:
        return self.target.release.has(span)

    def fits(self, *, inputs: int = 1, outputs: int = 1) -> bool:
        shard = self.shard
        return shard is None or not (shard.inputs.size % inputs or shard.width % outputs)

    def report(self, consequence: Consequence, code: str, message: str, *cures: Need) -> None:
        self.problems.append(Problem(consequence, message, code=code, cures=cures))

    def refuse(self, code: str, message: str, *cures: Need) -> None:
        self.report(REFUSED, code, message, *cures)

    def refuse_scheme(self, message: str, *cures: Need) -> None:
        self.refuse("unsupported-scheme", message, *cures, TO_DENSE)

    def refuse_as_unknown(self) -> None:
        """Refuse a compressed-tensors scheme that no release has a kernel for."""
        self.refuse_scheme(
            f"vLLM has no kernel for {self.encoding}. "
            'It stops with "No compressed-tensors compatible scheme was found".'
        )

    def fall_back(self, kernel: str, best: str, reason: str, *cures: Need) -> None:
        message = f"{reason}, so vLLM falls back from {best} to {kernel}."
        self.report(SLOW, "slow-kernel", message, *cures)

    def require(self, span: Span, what: str, *cures: Need) -> bool:
        """Whether the release has a feature. If not, that is a problem."""
        if not self.has(span):
            self.refuse_scheme(self.target.release.lacks(span, what), *cures)
        return self.has(span)

    def require_gpu(self, floor: int, what: str, *cures: Need) -> bool:
        if self.capability < floor:
            message = f"{self.target.release} needs {generation(floor)} or newer for {what}."
            self.refuse("gpu-too-old", message, *cures, TO_DENSE)
        return self.capability >= floor

    def require_whole_groups(self, outcome: str, cut: Cut | None = None) -> bool:
        """Whether a rank's inputs end where a group does. `outcome` is what vLLM does if not."""
        cut, size = cut or (self.shard.inputs if self.shard else None), self.scheme.group_size
        if cut is None or not size or not cut.size % size:
            return True
        message = f"{cut.share('inputs')}, which cuts a group of {size}. {outcome}"
        consequence = WRONG_NUMBERS if outcome == self.wrong_scales else REFUSED
        self.report(consequence, "group-split", message, *cut.padding(size), *self.regroupings(cut))
        return False

    def require_whole_words(self, *cuts: Cut, noun: str) -> None:
        """Codes are packed into 32-bit words, which the loader cannot cut."""
        per_word = 32 // gcd(32, self.scheme.bits)
        for cut in cuts:
            if cut.size % per_word:
                message = (
                    f"{cut.share(noun)}, which does not fill whole 32-bit words at "
                    f"{self.scheme.bits} bits each. vLLM fails or misplaces them while loading."
                )
                self.refuse("word-split", message, *cut.padding(per_word), TO_DENSE)
                return

    def regroupings(self, cut: Cut | None = None) -> list[Need]:
        """The cures that repeat scales for smaller groups, which divide `cut`."""
        scheme = self.scheme
        if scheme.act_order or (scheme.type == "float" and scheme.strategy != "block"):
            return []
        cut = cut or (self.shard.inputs if self.shard else None)
        room = gcd(scheme.group_size, cut.size if cut else 0)
        return [Regroup(s) for s in (128, 64, 32) if s != scheme.group_size and not room % s]

    def usable_groups(self) -> list[Need]:
        """The cures for a group size that no kernel takes. Padding may have to follow."""
        return self.regroupings(Cut("one", 0))

    def tile_misfit(self, *, inputs: int, outputs: int) -> tuple[str, tuple[Need, ...]]:
        """Which side of the shard does not fit a kernel's tile, and the cures."""
        shard = self.shard
        assert shard
        if shard.inputs.size % inputs:
            words = f"{shard.inputs.share('inputs')}, not a multiple of {inputs}"
            return words, shard.inputs.padding(inputs)
        whole = sum(cut.whole for cut in shard.outputs)
        words = f"The layer has {whole} outputs"
        words += f", {shard.width} on each rank" * (whole != shard.width)
        step = (
            outputs // gcd(outputs, len(shard.outputs)) if len({*shard.outputs}) == 1 else outputs
        )
        stray = next(cut for cut in shard.outputs if cut.size % step)
        return f"{words}, not a multiple of {outputs}", stray.padding(step)
