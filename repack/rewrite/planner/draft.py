"""What a set of choices would produce, worked out on one module of each kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from repack.engines.predict import Prediction, predict
from repack.engines.problem import Problem
from repack.engines.target import Target
from repack.errors import UnsupportedError
from repack.formats.methods.detect import parse_method
from repack.formats.methods.method import KEY, Method
from repack.formats.reading import FORMATS, Reading
from repack.formats.spec import WeightSpec
from repack.model.model import Model
from repack.model.module import Module
from repack.rewrite.pipeline import module_job
from repack.rewrite.planner.choices import Choices
from repack.rewrite.planner.config import needs_new_labels, output_config
from repack.rewrite.planner.source_index import SourceIndex, count_modules, stored_bytes
from repack.rewrite.stacking import can_stack


@dataclass(frozen=True)
class Draft:
    source_index: SourceIndex
    choices: Choices
    targets: Sequence[Target]
    specs: dict[str, WeightSpec]
    """The output's spec for each kind of module."""

    model: Model

    @cached_property
    def predictions(self) -> list[Prediction]:
        return [predict(self.model, target) for target in self.targets]

    @property
    def errors(self) -> list[tuple[Problem, Target]]:
        return [(error, each.target) for each in self.predictions for error in each.errors]

    @property
    def warnings(self) -> list[tuple[Problem, Target]]:
        return [(warning, each.target) for each in self.predictions for warning in each.warnings]

    @cached_property
    def nbytes(self) -> int:
        kinds = self.source_index.kinds
        return sum(
            stored_bytes(spec) * count_modules(kinds[kind]) for kind, spec in self.specs.items()
        )

    @property
    def growth(self) -> float:
        return self.nbytes / self.source_index.nbytes - 1

    @property
    def kv_growth(self) -> float:
        source = self.source_index.architecture
        before, after = (each.axes.heads() for each in (source, source.resized(self.choices.sizes)))
        return 0 if source.has_latent_attention else after.kv_heads / before.kv_heads - 1

    def changed(self) -> list[tuple[list[Module], WeightSpec, WeightSpec]]:
        """The members of each kind whose spec changes, with that spec before and after."""
        kinds = self.source_index.kinds
        pairs = ((kinds[kind], kinds[kind][0].spec, after) for kind, after in self.specs.items())
        return [(m, before, after) for m, before, after in pairs if before and before != after]


def make_draft(source_index: SourceIndex, choices: Choices, targets: Sequence[Target]) -> Draft:
    """Raises UnsupportedError if the method cannot hold the result, or MixedScalesError."""
    specs = {}
    for kind, (module, *_) in source_index.kinds.items():
        job = module_job(source_index, choices, module, kind)
        specs[kind] = spec = job.weight().spec
        if spec != module.spec and (objection := FORMATS[spec.encoding.format].objection(spec)):
            raise UnsupportedError(objection)
        if module.stack and module.spec and not can_stack(module.spec, spec):
            raise UnsupportedError(f"Loaders read {spec.encoding.format} experts only one by one")
        if source_index.model.method.rotations and (job.padding or job.down):
            raise UnsupportedError("Rotations at run time fix the size and order of the channels")
    if source_index.model.method.rotations and choices.method != source_index.model.method.name:
        raise UnsupportedError("No other format applies the rotations that the weights need")

    source, architecture = source_index.model, source_index.architecture.resized(choices.sizes)
    encodings = {kind: spec.encoding for kind, spec in specs.items()}
    config = output_config(source_index, choices, encodings)
    is_relabelled = needs_new_labels(source_index, choices, encodings)
    method = source.method
    if is_relabelled:
        method = parse_method(config[KEY]) if KEY in config else Method({})
    modules = {}
    for kind, spec in specs.items():
        module = source_index.modules[kind]
        declared = spec.encoding if is_relabelled else module.declared
        slot = module.slot and architecture.slot_like(module.slot)
        modules[kind] = replace(module, slot=slot, declared=declared, reading=Reading(spec, ()))
    known = source.architecture and architecture
    model = Model(source.checkpoint, config, method, known, modules, source.tensors)
    return Draft(source_index, choices, targets, specs, model)
