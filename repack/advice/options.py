"""Weighs each scheme by checking the config that it would give."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from repack.advice.ignore import always_ignored, entries_for
from repack.advice.schemes import CANDIDATES, Candidate
from repack.checkpoint.checkpoint import CONFIG, read_checkpoint
from repack.checkpoint.json_file import Json, dump_json
from repack.checkpoint.store import MemoryStore
from repack.engines.flags import cure_by_flag
from repack.engines.layers import Layer, fuse
from repack.engines.memory.budget import Memory
from repack.engines.memory.weights import weight_bytes
from repack.engines.predict import predict
from repack.engines.problem import SLOW
from repack.engines.target import Target
from repack.errors import CheckpointError, FixRefusedError, UnsupportedError
from repack.formats.methods.method import KEY
from repack.model.model import Model, read_model
from repack.rewrite.offer import repair_from_headers
from repack.rewrite.planner.config import without_quantization
from repack.rewrite.planner.plan import Plan, make_plan
from repack.rewrite.request import parse_request
from repack.validate.finding import Finding
from repack.validate.fleet import Outcomes
from repack.validate.rules.memory import OUT_OF_MEMORY
from repack.validate.subject import Subject

USUAL_CONTEXT = 32_768
_SMALL_SHARE = 0.05
"""Layers that stand in a scheme's way stay floats, while they hold less of the weights."""

_STATUSES = ("pass", "fixable", "incomplete", "fail")


@dataclass(frozen=True, repr=False)
class Option:
    candidate: Candidate
    model: Model
    outcomes: Outcomes
    padding: Plan | None = None
    """What `fix` must do after quantizing."""

    obstacle: str | None = None
    """Why the quantizer cannot make it."""

    def __repr__(self) -> str:
        return f"<Option {self.candidate.name}: {self.verdict}>"

    @cached_property
    def findings(self) -> Sequence[Finding]:
        return self.outcomes.merged().findings

    @property
    def memories(self) -> list[Memory | None]:
        growth = self.padding.draft.growth if self.padding else 0
        return [s.memory and s.memory.grown(growth) for s, _ in self.outcomes.by_target]

    @property
    def kernels(self) -> list[dict[str, str]]:
        if self.padding:
            by_target = {each.target: each for each in self.padding.draft.predictions}
            return [by_target[subject.target].kernels for subject, _ in self.outcomes.by_target]
        return [subject.prediction.kernels for subject, _ in self.outcomes.by_target]

    @property
    def verdict(self) -> str:
        if self.obstacle or any(memory and memory.verdict == "fail" for memory in self.memories):
            return "fail"
        return "fixable" if self.padding else self.outcomes.merged().verdict()

    @property
    def nbytes(self) -> int:
        growth = self.padding.draft.growth if self.padding else 0
        return int(weight_bytes(self.model, Target(), 2) * (1 + growth))

    @property
    def reason(self) -> str | None:
        """What keeps it from passing as it is."""
        if self.obstacle or self.verdict == "pass":
            return self.obstacle
        causes = [finding for finding in self.findings if finding.verdict != "pass"]
        if self.padding and self.verdict == "fail":
            return "It does not fit once it is padded."
        return min(causes, key=lambda f: (f.verdict != "fail", f.code != OUT_OF_MEMORY)).message

    @property
    def flag(self) -> str | None:
        """One with which the targets that refuse it take it as it is."""
        return cure_by_flag(self.model, [subject.target for subject, _ in self.outcomes.by_target])

    def rank(self) -> tuple[bool, int, int, bool]:
        """One that runs, with the most of the wanted context, unpadded and at full speed."""
        shortfalls = (
            (m.target.max_model_len or min(m.default_length, USUAL_CONTEXT)) - m.longest_context
            for m in self.memories
            if m
        )
        if self.padding:
            is_slow = any(each.slow for each in self.padding.draft.predictions)
        else:
            is_slow = any(finding.consequence is SLOW for finding in self.findings)
        status = _STATUSES.index(self.verdict)
        return status > 1, max([0, *shortfalls]), status, is_slow


def weigh_options(base: Model, targets: Sequence[Target]) -> list[Option]:
    """The best first. Raises UnsupportedError if the base's architecture is not known."""
    config = without_quantization(base.config)
    floats = _read(base.label, config)
    if floats.architecture is None:
        unknown = floats.unknown_architecture or "; ".join(floats.config_errors)
        raise UnsupportedError(f"{base.label}: repack cannot plan for {unknown}")
    ignore = always_ignored(floats.architecture)
    options = (_weigh(candidate, floats, ignore, targets) for candidate in CANDIDATES)
    return sorted(options, key=Option.rank)


def _weigh(
    candidate: Candidate, floats: Model, ignore: list[str], targets: Sequence[Target]
) -> Option:
    def quantized(entries: list[str]) -> Model:
        return _read(floats.label, floats.config | {KEY: candidate.quantization_config(entries)})

    model = quantized(ignore)
    if spared := list(_small_obstacles(model, targets)):
        more = entries_for(each for layer in spared for each in layer.blueprints)
        model = quantized([*ignore, *more])
    subject = Subject(model, targets[0])
    option = Option(candidate, model, Outcomes.of_headers(subject, targets))
    if ragged := next(filter(_is_ragged, fuse(model, targets[0])), None):
        return replace(
            option, obstacle=f"The groups do not divide the inputs of {ragged.names[0]}."
        )
    if any(not each.prediction.runs for each, _ in option.outcomes.by_target):
        with suppress(FixRefusedError, CheckpointError):
            source = repair_from_headers(subject, tuple(option.findings), targets)
            plan = make_plan(source, parse_request(targets, "compressed-tensors", None))
            # With smaller groups it would be another of the candidates, and a worse one.
            if not (plan.needs_consent or plan.draft.choices.group_size):
                return replace(option, padding=plan)
    return option


def _small_obstacles(model: Model, targets: Sequence[Target]) -> Iterator[Layer]:
    refused = {
        name
        for target in targets
        for error in predict(model, target).errors
        for name in error.modules
    }
    layers = fuse(model, targets[0])
    allowance = _SMALL_SHARE * sum(map(_count_weights, layers))
    for layer in sorted(layers, key=_count_weights):
        is_obstacle = _is_ragged(layer) or not refused.isdisjoint(layer.names)
        if layer.encoding.weights and is_obstacle and not _is_attention(layer):
            allowance -= _count_weights(layer)
            if allowance >= 0:
                yield layer


def _is_attention(layer: Layer) -> bool:
    """It is a small share of a model with experts, and much of what each token computes."""
    return layer.role in ("qkv", "o")


def _count_weights(layer: Layer) -> int:
    return sum(m.copies * prod(m.slot.blueprint.shape or ()) for m in layer.modules if m.slot)


def _is_ragged(layer: Layer) -> bool:
    """llm-compressor takes whole groups only."""
    scheme = layer.encoding.weights
    size = scheme.group_size if scheme and scheme.strategy == "group" else 0
    return size > 0 and any(each.shape and each.matrix[1] % size for each in layer.blueprints)


def _read(label: str, config: Json) -> Model:
    store = MemoryStore(label, {CONFIG: dump_json(config)})
    return read_model(read_checkpoint(store, config_only=True))
