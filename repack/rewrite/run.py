"""Carries out a plan: writes it, reads it back, proves it and checks it, and only then shows it."""

from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.json_file import dump_json
from repack.checkpoint.manifest import INDEX, RECEIPT
from repack.checkpoint.staging import staged_folder
from repack.checkpoint.store import FolderStore
from repack.checkpoint.writer import index_of
from repack.errors import FixRefusedError
from repack.model.model import Model, read_model
from repack.model.names import KV_SUFFIXES
from repack.rewrite.planner.config import output_config
from repack.rewrite.planner.plan import Plan, explain_finding
from repack.rewrite.proof.comparison import ONLY_IN_FIRST, OTHER_ACTIVATIONS, Comparison, compare
from repack.rewrite.proof.measure import Difference
from repack.rewrite.receipt import make_receipt
from repack.rewrite.side_files import gather_side_files
from repack.rewrite.tasks import task_bytes, write_tasks
from repack.rewrite.write import output_encodings, output_tasks
from repack.validate.check import Outcome, check_headers, check_weights
from repack.validate.finding import Finding
from repack.validate.installed_engine import with_installed_engine
from repack.validate.subject import Subject
from repack.workers import Workers


@dataclass(frozen=True)
class Written:
    proof: Comparison
    warnings: tuple[Finding, ...]
    """What `check` still says of the output."""

    left_behind: list[str]
    notes: list[str]
    """What became of the source's other files."""


def carry_out(plan: Plan, out: Path, shard_bytes: int, workers: Workers) -> Written:
    tasks = output_tasks(plan)
    config = output_config(plan.draft.source_index, plan.draft.choices, output_encodings(plan))
    carried = gather_side_files(plan, config)
    with staged_folder(out, task_bytes(tasks) + carried.nbytes) as folder:
        workers.require_visible(folder)
        write_tasks(tasks, folder, shard_bytes, workers)
        if carried.needs_index and not (folder / INDEX).exists():
            (folder / INDEX).write_bytes(index_of(read_checkpoint(FolderStore(folder))))
        carried.write(folder)
        written = read_model(read_checkpoint(FolderStore(folder, str(out))))
        _require_library_opens(folder, written.checkpoint)
        warnings = _require_pass(written, plan, workers)
        proof = compare(plan.source.model, written, workers, "Proving")
        _require_proof(proof, plan)
        (folder / RECEIPT).write_bytes(dump_json(make_receipt(plan, proof)))
    # What a producer lost stays lost, though the new format no longer shows it.
    codes = {warning.code for warning in warnings}
    inherited = (f for f in plan.source.findings if f.stage == "weights" and not f.needs)
    warnings += tuple(finding for finding in inherited if finding.code not in codes)
    return Written(proof, warnings, sorted(carried.left_behind), carried.notes())


def _require_library_opens(folder: Path, written: Checkpoint) -> None:
    """Our own parser could share a mistake with our writer, so ask the one that loaders use."""
    for name, tensors in written.shards.items():
        try:
            with safe_open(folder / name, "numpy") as shard:
                fault = None if set(shard.keys()) == tensors.keys() else "it finds other tensors"
        except SafetensorError as error:
            fault = str(error)
        if fault:
            raise FixRefusedError(f"The safetensors library cannot read the new {name}: {fault}.")


def _require_pass(written: Model, plan: Plan, workers: Workers) -> tuple[Finding, ...]:
    first, *others = (Subject(written, target) for target in plan.request.targets)
    outcome = check_weights(first, _check_on_target(first), workers)
    for subject in others:
        new = [f for f in _check_on_target(subject).findings if f not in outcome.findings]
        outcome = replace(outcome, findings=(*outcome.findings, *new))
    # An unknown architecture leaves the output in no more doubt than its source.
    gaps = {} if written.unknown_architecture and not written.unknown_format else outcome.gaps
    if outcome.errors or gaps:
        reasons = [*map(explain_finding, outcome.errors[:3]), *gaps.values()]
        raise FixRefusedError("\n".join(["The rewritten checkpoint would still fail.", *reasons]))
    return outcome.findings


def _check_on_target(subject: Subject) -> Outcome:
    return with_installed_engine(subject, check_headers(subject))


def _require_proof(proof: Comparison, plan: Plan) -> None:
    """Every difference must be one that a lossy step of the plan announced."""
    draft = plan.draft
    rounded = set(draft.source_index.unfoldable if draft.choices.orders_columns else ())
    other_activations: set[str] = set()
    for members, before, after in draft.changed():
        if before.encoding.weights and not after.encoding.weights:
            rounded.update(module.name for module in members)
        if before.encoding.activations != after.encoding.activations:
            other_activations.update(module.name for module in members)

    def is_announced(name: str, difference: Difference) -> bool:
        if difference == ONLY_IN_FIRST:
            return draft.choices.drops_kv_scheme and name.endswith(KV_SUFFIXES)
        if difference.other_activations and name not in other_activations:
            return False
        return difference == OTHER_ACTIVATIONS or (name in rounded and difference.is_rounding)

    faults = [f"{n}: {d.reason}" for n, d in proof.differences.items() if not is_announced(n, d)]
    allowed = (
        {"kv_cache_scheme", "attention_quantization"} if draft.choices.drops_kv_scheme else set()
    )
    faults += [f"the setting {key} changed" for key in proof.settings.keys() - allowed]
    if faults:
        raise FixRefusedError(
            f"The proof failed, at {faults[0]}. The disk or the memory returned other bytes than "
            "were written, the source changed meanwhile, or repack has a bug."
        )
