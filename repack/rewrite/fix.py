"""`fix` from end to end: open the source, repair it, plan, and carry the plan out."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.folder import is_own_file, require_own_files
from repack.checkpoint.manifest import CONFIG
from repack.checkpoint.model_files import model_files
from repack.checkpoint.source import Source, is_hub_id, open_checkpoint, with_every_file
from repack.checkpoint.staging import refuse_unsafe_output
from repack.checkpoint.store import JoinedStore, MemoryStore
from repack.errors import FixRefusedError, UsageError
from repack.model.model import Model
from repack.model.opening import open_model, open_sound
from repack.rewrite.offer import repair_from_headers
from repack.rewrite.planner.plan import Plan, explain_finding, make_plan, require_consent
from repack.rewrite.repair import repair
from repack.rewrite.request import FixRequest
from repack.rewrite.run import Written, carry_out
from repack.validate.check import Outcome, check_weights
from repack.validate.finding import Finding
from repack.validate.fleet import Outcomes
from repack.validate.installed_engine import with_installed_engine
from repack.validate.rule import judge
from repack.validate.rules.memory import OUT_OF_MEMORY, shortage
from repack.validate.subject import Subject
from repack.workers import Progress, start_workers


def run_fix(
    source: Source,
    out: Path,
    request: FixRequest,
    *,
    revision: str | None,
    base: Source | None,
    allow_lossy: bool,
    dry_run: bool,
    shard_bytes: int,
    scheduler: str | None,
    progress: Progress,
) -> tuple[Plan, Written | None, tuple[Finding, ...]]:
    """The plan, what was written unless it is a dry run, and what is not known of the result."""
    checkpoint = open_checkpoint(source, revision, download=False)
    if checkpoint.config_only and not dry_run:
        label = checkpoint.store.label
        raise UsageError(f"{label} is a lone config, which has no weights. Try --dry-run")
    refuse_unsafe_output(out, checkpoint.store.folder)
    if is_hub_id(source) and not dry_run:
        checkpoint = with_every_file(checkpoint)
    require_own_files(checkpoint.store.folder, model_files(checkpoint))
    base_model, notes = (None, []) if base is None else _open_base(base, download=not dry_run)
    subject = Subject(open_model(checkpoint), request.targets[0], base_model)

    if dry_run:
        findings = Outcomes.of_headers(subject, request.targets).merged().findings
        plan = make_plan(repair_from_headers(subject, findings, request.targets), request)
        _require_room(plan)
        require_consent(plan, allow_lossy)
        return plan, None, _unknowns_of(plan)
    with start_workers(scheduler, progress) as workers:

        def findings_of(model: Model) -> tuple[Finding, ...]:
            outcomes = Outcomes.of_headers(replace(subject, model=model), request.targets)
            return outcomes.after(partial(check_weights, workers=workers)).merged().findings

        repaired = repair(subject.model, findings_of(subject.model), base_model, findings_of)
        plan = make_plan(repaired, request)
        _require_room(plan)
        require_consent(plan, allow_lossy)
        _unknowns_of(plan)  # a refusal is cheaper now than after the writing
        written = carry_out(plan, out, shard_bytes, workers)
        unknowns = tuple(each for each in written.warnings if each.verdict == "incomplete")
        return plan, replace(written, notes=[*written.notes, *notes]), unknowns


def _unknowns_of(plan: Plan) -> tuple[Finding, ...]:
    """What is not known of the planned config. An installed engine may refuse it outright."""
    draft, unknowns = plan.draft, []
    config = Checkpoint(MemoryStore(draft.model.label, {}), True, draft.model.config)
    for prediction in draft.predictions:
        findings = judge(prediction.problems, prediction.target, "headers", predicted=True)
        subject = Subject(replace(draft.model, checkpoint=config), prediction.target)
        outcome = with_installed_engine(subject, Outcome(tuple(findings), "headers"))
        if outcome.errors:
            reasons = map(explain_finding, outcome.errors[:3])
            raise FixRefusedError("\n".join(["The rewritten checkpoint would fail.", *reasons]))
        unknowns += outcome.unknowns
    return tuple(dict.fromkeys(unknowns))


def _require_room(plan: Plan) -> None:
    for target in plan.request.targets:
        memory = Subject(plan.source.model, target).memory
        if memory and (grown := memory.grown(plan.draft.growth)).verdict == "fail":
            raise FixRefusedError(f"{OUT_OF_MEMORY}: The copy would not fit. {shortage(grown)}")


def _open_base(base: Source, *, download: bool) -> tuple[Model, list[str]]:
    """The base without what lies behind its links, so that no repair can copy that. And notes."""
    checkpoint = open_checkpoint(base, download=download)
    store, folder = checkpoint.store, checkpoint.store.folder
    require_own_files(folder, [CONFIG, *checkpoint.manifest.shards])
    if folder is None or is_hub_id(base):
        return open_sound(checkpoint), []
    own = {name: store for name in store.tree if is_own_file(folder, name)}
    notes = [
        f"The base's {name} is a link that leads out of its folder, and was not followed."
        for name in model_files(checkpoint)
        if name not in own
    ]
    return open_sound(read_checkpoint(JoinedStore(store.label, own, folder))), notes
