"""The result of `plan`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repack import wording
from repack.advice.options import Option
from repack.checkpoint.json_file import Json
from repack.engines.fleet import fleet_flags
from repack.engines.problem import Verdict
from repack.engines.target import Target
from repack.report.document import (
    VERDICT_TONES,
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Table,
    Toned,
)
from repack.report.result import STAMP, Result


@dataclass(frozen=True, repr=False)
class Advice(Result):
    base: str
    targets: Sequence[Target]
    weighed: Sequence[Option]
    """The best first."""

    recipe: Path | None = None

    @property
    def options(self) -> list[Option]:
        """Those that are not known to fail."""
        return [option for option in self.weighed if option.verdict != "fail"]

    @property
    def verdict(self) -> Verdict:
        if not self.options:
            return "fail"
        return "incomplete" if self.options[0].verdict == "incomplete" else "pass"

    def to_dict(self) -> Json:
        refused = (option for option in self.weighed if option.verdict == "fail")
        return {
            **STAMP,
            "verdict": self.verdict,
            "base": self.base,
            "targets": [target.to_dict() for target in self.targets],
            "options": [_option_dict(option) for option in self.options],
            "refused": [{"name": each.candidate.name, "reason": each.reason} for each in refused],
            "recipe": self.recipe and str(self.recipe),
        }

    def document(self) -> Document:
        blocks: list[Block] = [Facts([("target", str(target)) for target in self.targets])]
        verdict, command = Toned("No scheme runs there.", "bad"), None
        if options := self.options:
            header = ("scheme", "verdict", "size", "context", "kernels")
            blocks.append(Table("Schemes, the best first", header, [*map(_row, options)]))
            best = options[0]
            blocks.append(
                Bullets(f"Ignore, for {best.candidate.name}", best.model.method.raw["ignore"])
            )
            written = f" Its recipe is in {self.recipe}." if self.recipe else ""
            verdict = Toned(f"Best: {best.candidate.name}.{written}", VERDICT_TONES[best.verdict])
            words = ["fix", "QUANTIZED", "OUT"] if best.padding else ["check", "QUANTIZED"]
            line = shlex.join(["repack", *words, *fleet_flags(self.targets)])
            command = Command("After quantizing", line)
        padded = [f"{o.candidate.name}: {_way_out(o)}" for o in options if o.padding]
        blocks += [
            Bullets("Padding", padded),
            Bullets("Refused, or not known to run", self._reasons()),
        ]
        return Document(f"repack plan {self.base}", verdict, blocks, command)

    def _reasons(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for option in self.weighed:
            if option.verdict in ("fail", "incomplete"):
                names.setdefault(str(option.reason), []).append(option.candidate.name)
        return [f"{'; '.join(alike)}: {reason}" for reason, alike in names.items()]


def _option_dict(option: Option) -> Json:
    """`memory` and `kernels` are those of the first target."""
    memories = [memory and memory.to_dict() for memory in option.memories]
    padding = option.padding and {
        "steps": [step.text for step in option.padding.steps],
        "growth": option.padding.draft.growth,
        "flag_instead": option.flag,
    }
    return {
        "name": option.candidate.name,
        "verdict": option.verdict,
        "reason": option.reason,
        "quantization_config": option.model.method.raw,
        "needs_data": option.candidate.needs_data,
        "bytes": option.nbytes,
        "memory": memories[0],
        "kernels": option.kernels[0],
        "padding": padding,
        "targets": [
            {"memory": m, "kernels": k} for m, k in zip(memories, option.kernels, strict=True)
        ],
    }


def _row(option: Option) -> list[Toned]:
    contexts = [memory.longest_context for memory in option.memories if memory and memory.pool]
    names = (n for kernels in option.kernels for each in kernels.values() for n in each.split("+"))
    return [
        Toned(option.candidate.name),
        Toned(option.verdict, VERDICT_TONES[option.verdict]),
        Toned(wording.size(option.nbytes)),
        Toned(f"{min(contexts):,}" if contexts else ""),
        Toned(", ".join(name for name in dict.fromkeys(names) if name != "unquantized")),
    ]


def _way_out(option: Option) -> str:
    assert option.padding
    steps = "; ".join(step.text for step in option.padding.steps)
    flag = f"Serve with {option.flag}, or: " if option.flag else ""
    return f"{flag}{steps} ({option.padding.draft.growth:+.1%})."
