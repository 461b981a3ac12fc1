"""The result of `fix`."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repack import wording
from repack.checkpoint.card import WRITE_A_CARD
from repack.checkpoint.json_file import Json
from repack.checkpoint.manifest import CARD
from repack.engines.flags import channel_scale_advice, cure_by_flag
from repack.engines.fleet import fleet_flags
from repack.engines.predict import predict
from repack.engines.target import Target
from repack.report.check import describe_kernels
from repack.report.diff import error_plot, error_table
from repack.report.document import Block, Bullets, Command, Document, Facts, Paragraphs, Toned
from repack.report.result import STAMP, Result
from repack.rewrite.planner.plan import Plan
from repack.rewrite.planner.steps import Step
from repack.rewrite.receipt import proof_summary
from repack.rewrite.run import Written
from repack.validate.finding import Finding


@dataclass(frozen=True, repr=False)
class FixResult(Result):
    plan: Plan
    out: Path
    outcome: Written | None
    """None after a dry run."""

    unknowns: tuple[Finding, ...] = ()
    """What repack does not know about the result on its targets."""

    @property
    def written(self) -> bool:
        return self.outcome is not None

    @property
    def steps(self) -> list[Step]:
        return self.plan.steps

    @property
    def exact(self) -> bool:
        return all(step.kind != "lossy" for step in self.steps)

    def to_dict(self) -> Json:
        draft, outcome = self.plan.draft, self.outcome
        before, after = self._kernels()
        return {
            **STAMP,
            "source": draft.source_index.model.label,
            "out": str(self.out),
            "written": self.written,
            "exact": self.exact,
            "confirmed": not self.unknowns,
            "targets": [target.to_dict() for target in draft.targets],
            "steps": [step._asdict() for step in self.steps],
            "size_growth": draft.growth,
            "kv_cache_growth": draft.kv_growth,
            "kernels_before": before,
            "kernels_after": after,
            "proof": proof_summary(outcome.proof) if outcome else None,
            "findings": [finding.to_dict() for finding in outcome.warnings] if outcome else [],
            "notes": self._notes(),
        }

    def document(self) -> Document:
        draft, outcome = self.plan.draft, self.outcome
        sizes = f"{wording.size(draft.source_index.nbytes)} to {wording.size(draft.nbytes)}"
        facts = [
            *(("target", line) for line in _target_lines(draft.targets)),
            ("size", f"{sizes} ({draft.growth:+.1%})"),
            ("KV cache", f"{draft.kv_growth:+.0%}" if draft.kv_growth else "unchanged"),
        ]
        before, after = self._kernels()
        if after:
            was = describe_kernels(before) if before else "none: it fails the check"
            facts += [("kernels before", was), ("kernels after", describe_kernels(after))]
        steps = [f"{step.kind}: {step.text}" for step in self.steps]
        blocks: list[Block] = [Facts(facts), Bullets("Steps", steps)]
        command = None
        if outcome:
            blocks += [error_table(outcome.proof, "Measured error"), *outcome.warnings]
            line = shlex.join(["repack", "check", str(self.out), *fleet_flags(draft.targets)])
            command = Command("fix does not run the model. To probe it", line)
        blocks.append(Bullets("Notes", self._notes()))
        return Document(
            f"repack fix {draft.source_index.model.label}", self._verdict(), blocks, command
        )

    def page_blocks(self) -> list[Block]:
        return [error_plot(self.outcome.proof)] if self.outcome else []

    def _verdict(self) -> Toned:
        unchanged = "" if self.steps else "Nothing needed changing. "
        if self.outcome is None:
            return Toned(f"{unchanged}Dry run: nothing was written.")
        proof = self.outcome.proof
        identical = proof.compared - len(proof.differences)
        share = (
            f"all {identical:,}"
            if not proof.differences
            else f"{identical:,} of {proof.compared:,}"
        )
        proved = f"Read back, {share} modules and tensors equal the source's."
        return Toned(f"{unchanged}Wrote {self.out}. {proved}", "good" if self.exact else "warn")

    def _kernels(self) -> tuple[dict[str, str], dict[str, str]]:
        """For the largest TP size. There are none before if the source does not run."""
        draft = self.plan.draft
        before = predict(draft.source_index.model, draft.targets[-1])
        return before.kernels if before.runs else {}, draft.predictions[-1].kernels

    def _notes(self) -> list[str]:
        draft, notes = self.plan.draft, []
        if self.unknowns:
            notes.append(f"The result is unconfirmed. {self.unknowns[0].message}")
        if self.plan.request.format == "compressed-tensors" and not draft.source_index.quantized:
            notes.append("The weights are floats, and stay so. `repack plan` says how to quantize.")
        method = draft.model.method
        if needed := method.transformers_needs:
            notes.append(
                f"transformers loads {method.name.upper()} only with {wording.listing(needed)} "
                "installed. It loads --format compressed-tensors as it is."
            )
        elif fault := method.transformers_fault():
            notes.append(f"{fault} It loads --format compressed-tensors correctly.")
        are_renamed = any("block_sparse_moe.experts.0.gate_proj" in name for name in draft.specs)
        if are_renamed and not self.plan.new_stacks:
            notes.append(
                "transformers looks for these experts as w1, w2 and w3, and leaves them random. "
                "The source's names are kept, and the engine reads them."
            )
        if flag := cure_by_flag(draft.source_index.model, draft.targets):
            notes.append(f"With {flag} the source runs there as it is.")
        if grown := sorted(key for key, _ in draft.choices.sizes):
            notes.append(
                f"It changes {wording.listing(grown)}, so LoRA adapters that were trained on the "
                "source's resized modules do not fit the copy."
            )
        if self.plan.request.channel_scales:
            notes += channel_scale_advice(draft.predictions[-1])
        if self.outcome:
            notes += self.outcome.notes
            if (
                CARD not in draft.source_index.model.checkpoint.store.files
                or CARD in self.outcome.left_behind
            ):
                notes.append(f"There is no model card ({CARD}). {WRITE_A_CARD}")
            elif self.steps:
                notes.append(
                    f"The model card is now stale: {CARD} was copied, and says nothing of these "
                    f"steps. {WRITE_A_CARD}"
                )
        return notes


def _target_lines(targets: Sequence[Target]) -> Iterator[str]:
    """Those that differ only in their TP size share a line."""
    sizes: dict[Target, list[int]] = {}
    for target in targets:
        sizes.setdefault(replace(target, tp=1), []).append(target.tp)
    for target, alike in sizes.items():
        yield str(target).replace("TP 1", f"TP {wording.listing(alike)}")


@dataclass(frozen=True, repr=False)
class FixRefusal(Result):
    """How the command shows a FixRefusedError."""

    source: str
    reason: str

    def to_dict(self) -> Json:
        return {**STAMP, "source": self.source, "written": False, "refused": self.reason}

    def document(self) -> Document:
        reasons = Paragraphs("", self.reason.split("\n"))
        verdict = Toned("REFUSED: nothing was written.", "bad")
        return Document(f"repack fix {self.source}", verdict, [reasons])
