"""What an engine will do with a model on a target."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from repack import wording
from repack.engines.catalog import engine_of
from repack.engines.chips import CHIPS, Chip
from repack.engines.engine import Host
from repack.engines.kernels.sharded_layer import ShardedLayer, context_of
from repack.engines.layers import UNPLACED, Layer, fuse, quantizes_at_load, runs_experts_apart
from repack.engines.loading import loading_problems
from repack.engines.methods import AT_LOAD, handling_of
from repack.engines.model_class import misreads_head_size
from repack.engines.module_lists import (
    misnamed_experts,
    misread_lists,
    swallowed_modules,
    unlisted_parts,
    untargeted_layers,
)
from repack.engines.problem import ENGINE, SLOW, Problem, Verdict, merge, worst
from repack.engines.recording import caveats, profile_problems
from repack.engines.sharding import ANY_MODULE, Shard, shard_of
from repack.engines.splitting import uneven_cuts
from repack.engines.support import config_problems
from repack.engines.target import Target
from repack.model.model import Model

_MOST_OFFERED_RANKS = 16


@dataclass(frozen=True)
class Prediction:
    target: Target
    problems: tuple[Problem, ...] = ()
    kernels: dict[str, str] = field(default_factory=dict)
    """The kernel of each fused role. With no GPU named, only those that every GPU agrees on."""

    slow: int = 0
    """How many fused roles get a slower kernel than their scheme could have."""

    dtype: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.verdict(self.target) == "fail"]

    @property
    def warnings(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.verdict(self.target) != "fail"]

    @property
    def verdict(self) -> Verdict:
        return worst(problem.verdict(self.target) for problem in self.problems)

    @property
    def runs(self) -> bool:
        """Whether nothing is known to stop or corrupt it."""
        return not self.errors


def predict(model: Model, target: Target) -> Prediction:
    """Judge the model on the target's GPU or, if it names none, on each that the release runs."""
    return _predict(model, fuse(model, target), target)


def working_sizes(model: Model, target: Target) -> list[int]:
    """The TP sizes at which the target runs the model."""
    layers, sizes = fuse(model, target), candidate_sizes(model)
    return [tp for tp in sizes if _predict(model, layers, replace(target, tp=tp)).runs]


def candidate_sizes(model: Model) -> list[int]:
    """The TP sizes that are worth offering in place of one that fails."""
    heads = model.architecture.size("num_attention_heads") if model.architecture else 0
    most = _MOST_OFFERED_RANKS
    return [tp for tp in range(1, most + 1) if (heads or most) % tp == 0]


def _predict(model: Model, layers: list[Layer], target: Target) -> Prediction:
    architecture, release = model.architecture, target.release
    cutting = replace(target, expert_parallel=True) if runs_experts_apart(model, target) else target
    misshapen = ("qkv", "o") if architecture and misreads_head_size(architecture, release) else ()
    shards = [
        (layer, shard_of(layer, architecture, cutting) if architecture else None)
        for layer in layers
        if not layer.is_mixed and not model.unknown_format and layer.role not in misshapen
    ]
    engine = engine_of(target)
    chips = [target.gpu.chip] if target.gpu else engine.generations(release)
    outcome = _combine({each: _on_gpu(model, shards, target, each) for each in chips})
    problems = [
        *profile_problems(model, layers, target),
        *config_problems(model, target),
        *engine.model_problems(model, target),
        *uneven_cuts(model, layers, cutting),
        *loading_problems(model, layers, target),
        *misnamed_experts(model, layers, target),
        *misread_lists(model, layers, target),
        *swallowed_modules(model, target),
        *unlisted_parts(model, layers),
        *untargeted_layers(model, layers, target),
        *outcome.problems,
    ]
    told = tuple(problem.told_for(target) for problem in merge(problems))
    return replace(outcome, problems=told, notes=_notes(model, target))


def _on_gpu(
    model: Model, shards: list[tuple[Layer, Shard | None]], target: Target, chip: Chip
) -> Prediction:
    engine = engine_of(target)
    dtype = engine.resolve_dtype(model, target, chip)
    method = handling_of(AT_LOAD if quantizes_at_load(model, target) else model.method)
    is_quantized = any(layer.encoding.weights for layer, _ in shards)
    problems = list(engine.host_problems(model, target, Host(chip, dtype, is_quantized)))
    kernels: dict[str, set[str]] = {}
    slow = set()
    context = context_of(model)
    for layer, shard in shards:
        encoding = layer.encoding
        if layer.role == "embedding" or (not layer.is_quantizable and encoding.format == "dense"):
            continue
        is_routed = layer.role == "experts" and not runs_experts_apart(model, target)
        placement = ShardedLayer(
            target, chip, dtype, method, encoding, shard, context, is_routed, layer.is_gated
        )
        kernel = engine.choose_kernel(placement)
        if kernel and layer.role != UNPLACED:
            kernels.setdefault(layer.role, set()).add(kernel)
        for problem in placement.problems:
            message = problem.message.replace(ANY_MODULE, layer.short_name)
            problems.append(replace(problem, message=message, modules=layer.names))
            if problem.consequence is SLOW:
                slow.add(layer.role)
    names = {role: "+".join(sorted(each)) for role, each in kernels.items()}
    return Prediction(target, tuple(merge(problems)), names, len(slow), dtype)


def _combine(outcomes: dict[Chip, Prediction]) -> Prediction:
    """One verdict for several GPUs. What holds on only some is a warning that names them."""
    *others, newest = outcomes.values()
    if not others:
        return newest
    places: dict[Hashable, dict[Chip, Problem]] = {}
    for chip, outcome in outcomes.items():
        for problem in outcome.problems:
            places.setdefault(problem.cause, {})[chip] = problem

    problems, local = [], []
    for found in places.values():
        problem = next(iter(found.values()))
        if len(found) == len(outcomes):
            problems.append(problem)
        elif problem.verdict(newest.target) != "pass":
            gpus = wording.listing(found, most=len(CHIPS))
            local.append((replace(problem, message=f"On {gpus}: {problem.message}"), tuple(found)))

    # If every GPU fails, though not all for one reason, each reason stays an error.
    has_common_error = any(problem.verdict(newest.target) == "fail" for problem in problems)
    stays_error = not has_common_error and not any(each.runs for each in outcomes.values())
    for problem, chips in local:
        readers = (ENGINE._replace(chips=chips),)
        problems.append(problem if stays_error else replace(problem, readers=readers))
    kernels = {
        role: kernel
        for role, kernel in newest.kernels.items()
        if all(other.kernels.get(role) == kernel for other in others)
    }
    slow = min(outcome.slow for outcome in outcomes.values())
    return Prediction(newest.target, tuple(problems), kernels, slow, newest.dtype)


def _notes(model: Model, target: Target) -> tuple[str, ...]:
    notes = list(caveats(target))
    if model.architecture is None and target.tp > 1:
        notes.append(
            f"The architecture is unknown, so its split among {target.tp} ranks is not checked."
        )
    return tuple(notes)
