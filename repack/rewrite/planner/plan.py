"""Turns a check's findings into the cheapest plan that passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from repack import wording
from repack.engines.flags import cure_by_flag
from repack.engines.predict import candidate_sizes
from repack.errors import CheckpointError, FixRefusedError, UnsupportedError
from repack.formats.methods.compressed_tensors import CompressedTensors
from repack.formats.methods.detect import METHODS
from repack.formats.methods.gptq import V1_ZERO_QUIRKS
from repack.model import needs
from repack.model.unstacking import unstacked
from repack.rewrite.pipeline import ModuleJob, kind_jobs
from repack.rewrite.planner.choices import Choices, apply_need
from repack.rewrite.planner.draft import Draft
from repack.rewrite.planner.search import Search
from repack.rewrite.planner.source_index import SourceIndex
from repack.rewrite.planner.steps import Step, lossy_steps, steps_of
from repack.rewrite.repair import Repaired
from repack.rewrite.request import FixRequest
from repack.rewrite.stacking import NewStack, stacks_for_floats
from repack.validate.finding import Finding

_LOSSY_NEEDS = (needs.Densify, needs.DropKvScheme)


class NoPlanError(FixRefusedError):
    """The checkpoint is sound, and nothing exact or lossy gets it past the target."""

    def __init__(self, problems: list[str], dead_ends: list[str], ways_out: list[str]) -> None:
        advice = " ".join([*dict.fromkeys(dead_ends), *ways_out])
        super().__init__("\n".join(filter(None, [*dict.fromkeys(problems), advice])))
        self.advice = advice if dead_ends else ""
        """What the problems' own remedies do not say."""


@dataclass(frozen=True)
class Plan:
    source: Repaired
    draft: Draft
    request: FixRequest

    @cached_property
    def steps(self) -> list[Step]:
        resaves = [Step("repair", text) for text in self._describe_resaves()]
        steps = [*self.source.steps, *resaves, *steps_of(self.draft)]
        if self.new_stacks:
            steps.append(Step("exact", "Stack the experts, as transformers loads them"))
        return steps

    @cached_property
    def new_stacks(self) -> list[NewStack]:
        return stacks_for_floats(self.source.model, self.draft.specs.values())

    @property
    def needs_consent(self) -> bool:
        """Whether it takes --allow-lossy. Asking for dense weights is consent enough."""
        return bool(lossy_steps(self.draft)) and self.request.format != "dense"

    @property
    def resaves(self) -> list[Finding]:
        """The findings that are cured by writing out what was read."""
        return [finding for finding in self.source.findings if needs.Resave() in finding.needs]

    def jobs(self) -> list[tuple[str, ModuleJob]]:
        """Each module's kind and job, in the model's order."""
        source_index, choices = self.draft.source_index, self.draft.choices
        jobs = {
            job.module.name: (kind, job)
            for kind in source_index.kinds
            for job in kind_jobs(source_index, choices, kind)
        }
        return [jobs[name] for name in source_index.modules]

    def _describe_resaves(self) -> Iterator[str]:
        model = self.source.model
        for key, value in model.corrections.items():
            yield f"Set {key} to {value}, as the tensors show"
        if model.renamed:
            yield f"Rename {wording.count(len(model.renamed), 'tensor')}"
        codes = [finding.code for finding in self.resaves]
        if codes and not (model.corrections or model.renamed):
            yield f"Save the files afresh, which cures {wording.listing(dict.fromkeys(codes))}"


def make_plan(
    source: Repaired, request: FixRequest, source_index: SourceIndex | None = None
) -> Plan:
    """Raises FixRefusedError if an error would remain."""
    source_index = source_index or index_source(source)
    start = _starting_choices(source_index, source.findings, request)
    search = Search(source_index, request.targets, method_is_fixed=request.format is not None)
    if draft := search.run(start):
        return Plan(source, draft, request)
    if source.model.stacks and request.format != "dense":
        try:
            return make_plan(_with_experts_apart(source), request)
        except UnsupportedError as reason:
            search.dead_ends.append(f"{reason}.")
    errors = search.closest.errors if search.closest else []
    reasons = [f"{problem.code}: {problem.message}" for problem, _ in errors[:3]]
    ways_out = list(_ways_out(source, source_index, request))
    raise NoPlanError(reasons, search.dead_ends, ways_out)


def _with_experts_apart(source: Repaired) -> Repaired:
    step = Step("exact", "Store the stacked experts one by one")
    return replace(source, model=unstacked(source.model), steps=[*source.steps, step])


def require_consent(plan: Plan, allow_lossy: bool) -> None:
    if plan.needs_consent and not allow_lossy:
        steps = (f"- {step.text}." for step in plan.steps)
        ways_out = _ways_out(plan.source, plan.draft.source_index, plan.request)
        raise FixRefusedError(
            "\n".join(["No exact plan passes. With --allow-lossy it would:", *steps, *ways_out])
        )


def applied_needs(finding: Finding) -> list[needs.Need]:
    """A warning is not worth a lossy step."""
    is_error = finding.severity == "error"
    return [need for need in finding.needs if is_error or not isinstance(need, _LOSSY_NEEDS)]


def _ways_out(source: Repaired, source_index: SourceIndex, request: FixRequest) -> Iterator[str]:
    """What else the user could ask for, and get without loss."""

    def is_exact(other: FixRequest) -> bool:
        start = _starting_choices(source_index, source.findings, other)
        draft = Search(source_index, other.targets, other.format is not None).run(start)
        return draft is not None and not lossy_steps(draft)

    if flag := cure_by_flag(source_index.model, request.targets):
        yield f"With {flag} it runs as it is."
    if request.format and is_exact(replace(request, format=None)):
        yield "Without --format there is an exact plan."
        return
    target = request.targets[-1]
    others = (tp for tp in candidate_sizes(source_index.model) if tp != target.tp and target.tp > 1)
    if sizes := [n for n in others if is_exact(replace(request, targets=[replace(target, tp=n)]))]:
        yield f"It runs, as it is or after an exact fix, at TP {wording.listing(sizes)}."


def index_source(source: Repaired) -> SourceIndex:
    """Raises FixRefusedError if the source has damage that nothing can mend."""
    model = source.model
    if unknown := model.unknown_format:
        raise FixRefusedError(f"repack does not model {unknown}, so it cannot prove a rewrite.")
    errors = (finding for finding in source.findings if finding.severity == "error")
    if damage := [f for f in errors if not f.needs and not f.predicted]:
        raise FixRefusedError("\n".join(explain_finding(finding) for finding in damage[:3]))
    if model.architecture is None and not (model.unknown_architecture and model.checkpoint.tensors):
        unknown = model.unknown_architecture
        reason = f"repack does not model {unknown}." if unknown else "The checkpoint has no config."
        raise FixRefusedError(" ".join(model.config_errors) or reason)
    dense = (need for f in source.findings for need in f.needs if isinstance(need, needs.Densify))
    source_index = SourceIndex(model, frozenset(n for need in dense for n in need.modules))
    try:
        for module, *_ in source_index.kinds.values():
            module.weight()
    except CheckpointError as error:
        raise FixRefusedError(f"{error}.") from None
    return source_index


def explain_finding(finding: Finding) -> str:
    place = wording.places(finding.modules)
    return f"{finding.code}{f' in {place}' if place else ''}: {finding.message} {finding.remedy}"


def _starting_choices(
    source_index: SourceIndex, findings: Sequence[Finding], request: FixRequest
) -> Choices:
    choices = Choices(source_index.model.method.name)
    wanted = [need for finding in findings for need in applied_needs(finding)]
    if request.format in ("gptq", "awq") and not source_index.quantized:
        raise FixRefusedError(
            f"These weights are floats, and {request.format.upper()} would round them."
        )
    if request.channel_scales:
        wanted += _channel_scale_needs(source_index)
    for need in wanted:
        choices = apply_need(need, choices, source_index, request.targets[0])[0]
    if not choices.converted and (method := _method_of_tensors(source_index)) != choices.method:
        choices = replace(choices, method=method, relabelled=True)
    if request.format and choices.method not in (request.format, "dense"):
        return replace(choices, method=request.format, converted=True)
    if request.format and any(_is_outdated(source_index, kind) for kind in source_index.kinds):
        return replace(choices, converted=True)
    return choices


def _channel_scale_needs(source_index: SourceIndex) -> list[needs.Need]:
    schemes = {spec.scheme for spec in source_index.quantized}
    strategies = {scheme.strategy for scheme in schemes}
    if "tensor" in strategies:
        return [needs.ChannelScales(), needs.Convert("compressed-tensors")]
    if "channel" in strategies:
        return []
    found = wording.listing(sorted(f"({scheme})" for scheme in schemes)) or "not quantized"
    raise FixRefusedError(
        f"--scales channel spreads per-tensor scales, and these weights are {found}. "
        "Merging finer scales would round the weights again."
    )


def _method_of_tensors(source_index: SourceIndex) -> str:
    """The method that fits the stored formats. It is the config's, if that does."""
    formats = {spec.encoding.format for spec in source_index.quantized}
    for method in (type(source_index.model.method), *METHODS.values()):
        if formats <= set(method.formats):
            return method.name
    return CompressedTensors.name


def _is_outdated(source_index: SourceIndex, kind: str) -> bool:
    spec = source_index.modules[kind].spec
    assert spec
    encoding = spec.encoding
    is_unpacked = encoding.format == "int-quantized" and spec.scheme.bits < 8
    return bool(is_unpacked or encoding.sparsity or encoding.quirks - V1_ZERO_QUIRKS)
