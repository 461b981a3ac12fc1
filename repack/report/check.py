"""The result of `check`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from repack import wording
from repack.checkpoint.json_file import Json
from repack.engines.memory.budget import Memory
from repack.engines.problem import Verdict
from repack.engines.serving import serve_command
from repack.engines.target import Target
from repack.report.document import (
    VERDICT_TONES,
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Plot,
    Table,
    Toned,
)
from repack.report.plot import by_layer
from repack.report.result import STAMP, Result
from repack.validate.check import Outcome
from repack.validate.finding import STAGES, Finding, Stage
from repack.validate.fleet import Outcomes
from repack.validate.probe.result import ProbeResult
from repack.validate.samples.result import BaseComparison
from repack.validate.subject import Subject


@dataclass(frozen=True, repr=False)
class Report(Result):
    subject: Subject
    outcome: Outcome
    """With several targets, the first one's subject and the findings of all."""

    strict: bool
    comparison: BaseComparison | None = None
    remarks: tuple[str, ...] = ()
    by_target: tuple["Report", ...] = ()
    """Each target's own report, if there are several."""

    @classmethod
    def of(
        cls,
        outcomes: Outcomes,
        strict: bool,
        comparison: BaseComparison | None,
        ignore: Collection[str] = (),
    ) -> "Report":
        """`ignore` has the codes whose warnings are left out. A note names those that were."""
        shown = outcomes.without_warnings(ignore)
        merged = shown.merged()
        hidden = dict.fromkeys(
            f.code for f in outcomes.merged().findings if f not in merged.findings
        )
        remarks = (f"Warnings left out by --ignore: {', '.join(hidden)}.",) if hidden else ()
        first, *others = (cls(*each, strict, comparison, remarks) for each in shown.by_target)
        return replace(first, outcome=merged, by_target=(first, *others)) if others else first

    def stopped_short(self, depth: Stage, reason: str) -> "Report":
        """With `reason` for why no stage after the headers ran in full, up to `depth`."""
        outcome = self.outcome
        for stage in STAGES[1 : STAGES.index(depth) + 1]:
            outcome = outcome.extended(stage, [], reason)
        by_target = tuple(each.stopped_short(depth, reason) for each in self.by_target)
        return replace(self, outcome=outcome, by_target=by_target)

    @property
    def serve_command(self) -> str:
        return serve_command(self.source, self.subject.model, self.target, self.memory)

    @property
    def source(self) -> str:
        return self.subject.model.label

    @property
    def target(self) -> Target:
        return self.subject.target

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict(strict=self.strict)

    @property
    def findings(self) -> list[Finding]:
        return list(self.outcome.findings)

    @property
    def stages(self) -> dict[Stage, str]:
        return self.outcome.stages

    @property
    def probe(self) -> ProbeResult | None:
        return self.outcome.probe

    @property
    def kernels(self) -> dict[str, str]:
        return dict(self.subject.prediction.kernels)

    @property
    def memory(self) -> Memory | None:
        return self.subject.memory

    def to_dict(self) -> Json:
        return {
            **STAMP,
            "verdict": self.verdict,
            "source": self.source,
            "commit": self.subject.model.checkpoint.store.commit,
            "base": self._base_dict(),
            "target": self.target.to_dict(),
            "stages": self.stages,
            "could_not_run": dict(self.outcome.gaps),
            "findings": [finding.to_dict() for finding in self.findings],
            "probe": self.probe.to_dict() if self.probe else None,
            "kernels": self.kernels,
            "memory": self.memory and self.memory.to_dict(),
            "sparsity": self._sparsity(),
            "notes": self._notes(),
            "serve": self.serve_command if self.verdict == "pass" else None,
            "targets": [each._target_dict() for each in self._each_target],
        }

    @property
    def _each_target(self) -> tuple["Report", ...]:
        return self.by_target or (self,)

    def _target_dict(self) -> Json:
        return {
            "target": self.target.to_dict(),
            "verdict": self.verdict,
            "codes": list(dict.fromkeys(finding.code for finding in self.findings)),
            "kernels": self.kernels,
            "memory": self.memory and self.memory.to_dict(),
            "serve": self.serve_command if self.verdict == "pass" else None,
        }

    def document(self) -> Document:
        facts = [("model", self._summary())]
        if not self.by_target:
            facts.append(("target", str(self.target)))
        if commit := self.subject.model.checkpoint.store.commit:
            facts.append(("commit", commit))
        if base := self.subject.base:
            at = f" at {commit:.7}" if (commit := base.checkpoint.store.commit) else ""
            facts.append(("base", base.label + at))
        if self.comparison:
            facts.append(("against the base", self.comparison.summary()))
        if self.kernels and not self.by_target:
            facts.append(("kernels", describe_kernels(self.kernels)))
        if self.memory and not self.by_target:
            facts += _memory_facts(self.memory)
        if (sparsity := self._sparsity()) is not None:
            facts.append(("zeros", f"{sparsity:.1%} of the weights declared sparse"))
        blocks: list[Block] = [Facts(facts), *self._fleet_table(), *self.findings]
        if self.probe:
            blocks.append(Facts(self.probe.facts(), "Probe"))
        blocks.append(Bullets("Notes", [*self._gaps(), *self._notes()]))
        serve = Command("Serve it with", self.serve_command) if self.verdict == "pass" else None
        if self.by_target:
            passing = [each for each in self.by_target if each.verdict == "pass"]
            blocks += (Command(f"To serve it on {e.target}", e.serve_command) for e in passing)
            serve = None
        verdict = Toned(self._headline(), VERDICT_TONES[self.verdict])
        return Document(f"repack check {self.source}", verdict, blocks, serve)

    def page_blocks(self) -> list[Block]:
        from repack.report.inspection import grid
        from repack.rewrite.support_matrix import TP_SIZES, support_matrix, usual_gpus

        own, target = self._each_target[0], self.target
        stored = tuple(finding for finding in own.findings if finding.stage != "probe")
        gpus = dict.fromkeys(filter(None, [target.gpu, *usual_gpus()]))
        cells = support_matrix(self.subject, stored, list(gpus), sorted({*TP_SIZES, target.tp}))
        return [grid(cells, target), *self._plots()]

    def _fleet_table(self) -> Iterator[Table]:
        rows = [
            (
                Toned(str(each.target)),
                Toned(each.verdict, VERDICT_TONES[each.verdict]),
                Toned(_context(each.memory)),
                Toned(describe_kernels(each.kernels)),
            )
            for each in self.by_target
        ]
        if rows:
            yield Table("Targets", ("target", "verdict", "context", "kernels"), rows)

    def _base_dict(self) -> Json | None:
        if (base := self.subject.base) is None:
            return None
        samples = self.comparison and self.comparison.to_dict()
        return {"source": base.label, "commit": base.checkpoint.store.commit, "samples": samples}

    def _notes(self) -> list[str]:
        compared = self.comparison.notes() if self.comparison else []
        if self._is_only_sampled:
            compared.append(
                "The weights were only sampled. `--depth weights` downloads the model, and scans "
                "every value too."
            )
        notes = (n for each in self._each_target for n in each.subject.prediction.notes)
        return [*self.remarks, *compared, *dict.fromkeys(notes)]

    @property
    def _is_only_sampled(self) -> bool:
        return self.outcome.requested == "headers" and bool(
            self.comparison and self.comparison.errors
        )

    def _summary(self) -> str:
        model = self.subject.model
        stored = (
            members[0].spec.encoding if members[0].spec else members[0].declared
            for members in model.kinds
        )
        encodings = dict.fromkeys(str(e) for e in stored if e.weights or e.sparsity)
        otherwise = model.method.name if model.method.raw and not model.kinds else "not quantized"
        schemes = model.unknown_format or wording.listing(encodings, most=3) or otherwise
        return f"{model.config.get('model_type', 'unknown type')}, {schemes}"

    def _gaps(self) -> Iterator[str]:
        """Each reason once, unless a finding gives it."""
        stages: dict[str, list[Stage]] = {}
        for stage, why in self.outcome.gaps.items():
            if not any(why in finding.message for finding in self.findings):
                stages.setdefault(why.rstrip("."), []).append(stage)
        for why, names in stages.items():
            noun = "stage" if len(names) == 1 else "stages"
            yield f"The {wording.listing(names)} {noun} could not run in full: {why}."

    def _headline(self) -> str:
        errors = len(self.outcome.errors)
        counts = {"error": errors, "warning": len(self.findings) - errors}
        tally = (
            ", ".join(wording.count(n, noun) for noun, n in counts.items() if n) or "no findings"
        )
        by_status: dict[str, list[str]] = {}
        sampled: dict[Stage, str] = {"weights": "sampled"} if self._is_only_sampled else {}
        for stage, status in (self.stages | sampled).items():
            has_run = stage == "headers" or any(f.stage == stage for f in self.findings)
            status = "ran in part" if has_run and status == "could not run" else status
            by_status.setdefault(status, []).append(stage)
        stages = (
            f"{status.capitalize()}: {', '.join(names)}." for status, names in by_status.items()
        )
        return f"{self.verdict.upper()}: {tally}. {' '.join(stages)}"

    def _sparsity(self) -> float | None:
        shares = [s.sparsity for s in self.outcome.statistics.values() if s.sparsity is not None]
        return sum(shares) / len(shares) if shares else None

    def _plots(self) -> Iterator[Plot]:
        statistics = self.outcome.statistics.items()
        scales = {name: s.scale_max for name, s in statistics if s.scale_max is not None}
        zeros = {name: s.sparsity for name, s in statistics if s.sparsity is not None}
        if self.comparison:
            yield Plot(
                "Weight error against the base", by_layer(self.comparison.errors), is_share=True
            )
        yield Plot("Largest scale", by_layer(scales), logarithmic=True)
        yield Plot("Share of zeros", by_layer(zeros, min), is_share=True)
        if probe := self.probe:
            yield Plot("Peak activation", by_layer(probe.peaks), logarithmic=True)
            yield Plot(
                "Output error against the base",
                {"hidden state": dict(enumerate(probe.divergence))},
                is_share=True,
            )


def _memory_facts(memory: Memory) -> Iterator[tuple[str, str]]:
    shares = f"{wording.size(memory.weight_bytes)} of weights"
    if memory.cache_bytes > 0:
        shares += f", {wording.size(memory.cache_bytes)} of cache"
    yield "each GPU", shares
    if context := _context(memory):
        yield "context", context


def _context(memory: Memory | None) -> str:
    if not (memory and memory.requests and memory.verdict == "pass"):
        return ""
    requests = wording.count(int(memory.requests), "such request")
    fit, longest = f"{memory.context:,} tokens, {requests} at once", memory.longest_context
    return f"{fit}; up to {longest:,} fit" if longest > memory.context else fit


def describe_kernels(kernels: Mapping[str, str]) -> str:
    roles: dict[str, list[str]] = {}
    for role, kernel in kernels.items():
        roles.setdefault(kernel, []).append(role)
    if len(roles) == 1:
        return next(iter(roles))
    return "; ".join(f"{kernel} for {', '.join(names)}" for kernel, names in roles.items())
