"""One fused layer on one kind of GPU, and the problems that it meets on its way to a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

from repack.engines import features
from repack.engines.chips import Chip, cuda_chip
from repack.engines.features import Span
from repack.engines.methods import Handling
from repack.engines.problem import NOT_KNOWN, REFUSED, SLOW, WRONG_NUMBERS, Consequence, Problem
from repack.engines.sharding import Cut, Shard
from repack.engines.target import Target
from repack.formats.methods.modelopt import MIXED
from repack.formats.spec import DENSE, Encoding, Scheme
from repack.model.model import Model
from repack.model.needs import Convert, Need, Regroup

FP8_CAPABILITY = 89
HOPPER = 90
BLACKWELL = 100
DATACENTER_BLACKWELL = range(100, 110)
DESKTOP_BLACKWELL = range(120, 130)
MARLIN_GROUPS = (0, 32, 64, 128)
"""The group sizes that Marlin takes. 0 is one group for each channel."""


TO_COMPRESSED_TENSORS = Convert("compressed-tensors")
TO_DENSE = Convert("dense")


class Reaction(NamedTuple):
    """What an engine does with a shape that it cannot take."""

    sentence: str
    consequence: Consequence = REFUSED


class Context(NamedTuple):
    """What the choice of kernels takes from the model as a whole, rather than from one layer."""

    model_type: str = ""
    is_mixed_precision: bool = False
    """ModelOpt's MIXED_PRECISION, which has a config class and limits of its own."""

    has_static_order: bool = False
    """compressed-tensors' `actorder: weight`, which stores nothing and should change nothing."""

    has_sparse_targets: bool = False
    default: Encoding = DENSE
    """That of the modules which the config does not single out."""


def context_of(model: Model) -> Context:
    weights = (group.get("weights") or {} for group in model.method.config_groups.values())
    return Context(
        str(model.config.get("model_type")),
        model.method.algorithm == MIXED,
        any(each.get("actorder") in ("static", "weight") for each in weights),
        has_sparse_targets(model),
        model.method.default,
    )


def has_sparse_targets(model: Model) -> bool:
    sparsity = model.method.raw.get("sparsity_config")
    return isinstance(sparsity, dict) and bool(sparsity.get("targets"))


@dataclass(slots=True)
class ShardedLayer:
    target: Target
    chip: Chip
    dtype: str
    method: Handling
    encoding: Encoding
    shard: Shard | None
    """None if the layer's shape is unknown. Every limit on shapes is then taken as met."""

    context: Context = field(default_factory=Context)
    is_routed: bool = False
    is_gated: bool = True
    """Routed experts have a gate beside their up projection."""

    problems: list[Problem] = field(default_factory=list)

    @property
    def capability(self) -> int:
        return self.chip.capability

    @property
    def is_refused(self) -> bool:
        return any(problem.consequence in (REFUSED, WRONG_NUMBERS) for problem in self.problems)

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
    def has_trtllm(self) -> bool:
        """Whether FlashInfer can use TensorRT-LLM's kernels."""
        return self.target.cuda_toolkit and self.capability in DATACENTER_BLACKWELL

    @property
    def expert_cuts(self) -> tuple[Cut, ...]:
        """The inputs of routed experts: those of gate and up, and those of down."""
        return (*self.shard.outputs, self.shard.inputs) if self.shard else ()

    @property
    def wrong_scales(self) -> Reaction:
        release = self.target.release
        sentence = f"{release} loads this without an error and applies the wrong scales."
        return Reaction(sentence, WRONG_NUMBERS)

    @property
    def asserts(self) -> Reaction:
        return Reaction(f"{self.target.release.title} stops with a bare AssertionError.")

    def stops_with(self, error: str) -> Reaction:
        return Reaction(f'{self.target.release.title} stops with "{error}".')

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

    def refuse_experts(self, *cures: Need) -> str | None:
        """Returns no kernel, for a chooser to return."""
        release = self.target.release
        message = f"{release} has no kernel for experts of this shape in {self.encoding}."
        self.refuse_scheme(message, *cures)
        return None

    def admit_unknown(self) -> None:
        message = (
            f"repack does not know which of the kernels of {self.target.release} takes "
            f"{self.encoding} under {self.method.name}, if any does."
        )
        self.report(NOT_KNOWN, "unknown-kernel", message)

    def weight_only(self, kernel: str, reason: str) -> str:
        """A kernel that leaves activations in 16 bits: slower, if they were meant not to be."""
        if self.encoding.activations:
            message = f"{reason}, so activations stay in 16 bits, on a weight-only kernel."
            self.problems.append(Problem(SLOW, message, code="slow-kernel", keeps_inputs_wide=True))
        return kernel

    def fall_back(self, kernel: str, best: str, reason: str, *cures: Need) -> None:
        message = f"{reason}, so {self.target.release.title} falls back from {best} to {kernel}."
        self.report(SLOW, "slow-kernel", message, *cures)

    def require(self, span: Span, what: str, *cures: Need) -> bool:
        """Whether the release has a feature. If not, that is a problem."""
        if not self.has(span):
            self.refuse_scheme(self.target.release.lacks(span, what), *cures)
        return self.has(span)

    def require_gpu(self, floor: int, what: str, *cures: Need) -> bool:
        if self.capability < floor:
            message = f"{self.target.release} needs {cuda_chip(floor)} or newer for {what}."
            self.refuse("gpu-too-old", message, *cures, TO_DENSE)
        return self.capability >= floor

    def require_dtype(self, dtype: str, error: str, *cures: Need) -> bool:
        """Whether the model runs in `dtype`. float32 is refused for all kernels elsewhere."""
        if self.dtype not in (dtype, "float32"):
            message = f'{self.target.release} stops with "{error}". Use --dtype {dtype}.'
            self.refuse("dtype-refused", message, *cures)
        return self.dtype == dtype

    def require_method_dtype(self, dtype: str, method: str, *cures: Need) -> bool:
        error = f"torch.{self.dtype} is not supported for quantization method {method}"
        return self.require_dtype(dtype, error, *cures)

    def require_whole_groups(self, outcome: Reaction, *cuts: Cut) -> bool:
        """Whether a rank's inputs, or else these cuts, end where a group does."""
        size = self.scheme.group_size
        if self.shard is None or not size:
            return True
        strays = [cut for cut in cuts or [self.shard.inputs] if cut.size % size]
        for cut in strays:
            message = f"{cut.share('inputs')}, which cuts a group of {size}. {outcome.sentence}"
            cures = *cut.padding(size), *self.regroupings(cut)
            self.report(outcome.consequence, "group-split", message, *cures)
        return not strays

    def require_tile(self, code: str, outcome: str, *, inputs: int = 1, outputs: int = 1) -> bool:
        """Whether the shard is made of whole tiles. `outcome` is what happens if not."""
        if fits := self.fits(inputs=inputs, outputs=outputs):
            return fits
        reason, padding = self.tile_misfit(inputs=inputs, outputs=outputs)
        self.refuse(code, f"{reason}. {outcome}", *padding, TO_DENSE)
        return False

    def require_whole_words(self, *cuts: Cut, noun: str) -> None:
        """Codes are packed into 32-bit words, which the loader cannot cut."""
        per_word = 32 // gcd(32, self.scheme.bits)
        for cut in cuts:
            if cut.size % per_word:
                message = (
                    f"{cut.share(noun)}, which does not fill whole 32-bit words at "
                    f"{self.scheme.bits} bits each. {self.target.release.title} fails or misplaces "
                    "them while loading."
                )
                self.refuse("word-split", message, *cut.padding(per_word), TO_DENSE)
                return

    def regroupings(self, cut: Cut | None = None) -> list[Need]:
        """The cures that repeat scales for smaller groups, which divide `cut` or the inputs."""
        cut = cut or (self.shard.inputs if self.shard else None)
        return self.usable_groups(dividing=cut.size if cut else 0)

    def usable_groups(self, *, dividing: int = 0) -> list[Need]:
        """The cures for a group size that no kernel takes. Padding may have to follow."""
        scheme = self.scheme
        if scheme.act_order or (scheme.type == "float" and scheme.strategy != "block"):
            return []
        room = gcd(scheme.group_size, dividing)
        return [Regroup(s) for s in (128, 64, 32) if s != scheme.group_size and not room % s]

    def tile_misfit(self, *, inputs: int, outputs: int) -> tuple[str, tuple[Need, ...]]:
        """Which side of the shard does not fit a kernel's tile, and the cures."""
        shard = self.shard
        assert shard
        if shard.inputs.size % inputs:
            words = f"{shard.inputs.share('inputs')}, not a multiple of {inputs}"
            return words, shard.inputs.padding(inputs)
        whole = sum(cut.whole for cut in shard.outputs)
        words = f"The layer has {whole} outputs"
        if whole != shard.width:
            words += f", {shard.width} on each rank"
        has_equal_parts = len(set(shard.outputs)) == 1
        step = outputs // gcd(outputs, len(shard.outputs)) if has_equal_parts else outputs
        stray = next(cut for cut in shard.outputs if cut.size % step)
        return f"{words}, not a multiple of {outputs}", stray.padding(step)


def unrounded_modules(problems: Iterable[Problem]) -> frozenset[str]:
    """Those whose activations the target keeps in 16 bits, whatever their scheme says."""
    return frozenset(name for each in problems if each.keeps_inputs_wide for name in each.modules)
