"""The result of `eval`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from repack.checkpoint.json_file import Json
from repack.report.document import Document, Facts, Table, Toned
from repack.report.result import STAMP, Result


class Baseline(NamedTuple):
    source: str
    results: Json


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    source: str
    results: Json
    """lm-eval's metrics for each task, under its own keys."""

    higher_is_better: Json = field(default_factory=dict)
    base: Baseline | None = None

    @property
    def recovery(self) -> dict[str, dict[str, float | None]]:
        """For each task and metric, the share of the base's score that is kept. Less is worse."""
        recovery: dict[str, dict[str, float | None]] = {}
        for task, key in self._metrics() if self.base else ():
            kept, whole = self.results[task][key], self._base_score(task, key)
            if self.higher_is_better.get(task, {}).get(key.partition(",")[0]) is False:
                kept, whole = whole, kept
            recovery.setdefault(task, {})[key] = _ratio(kept, whole)
        return recovery

    def to_dict(self) -> Json:
        return {
            **STAMP,
            "source": self.source,
            "results": self.results,
            "base": self.base and self.base._asdict(),
            "recovery": self.recovery,
        }

    def document(self) -> Document:
        rows, recovery = [], self.recovery
        for task, key in self._metrics():
            metrics, (metric, _, selection) = self.results[task], key.partition(",")
            label = metric if selection == "none" else f"{metric} ({selection})"
            error = metrics.get(f"{metric}_stderr,{selection}")
            cells = [task, label, _number(metrics[key]), _number(error)]
            if self.base:
                cells += _number(self._base_score(task, key)), _number(recovery[task][key], ".1%")
            rows.append([Toned(text) for text in cells])
        header = ["Task", "Metric", "Value", "Standard error"]
        if self.base is None:
            return Document(f"repack eval {self.source}", None, [Table("", header, rows)])
        key = "Recovery is the value over the base's, or the reverse where lower is better."
        table = Table("", [*header, "Base", "Recovery"], rows, [key])
        facts = Facts([("base", self.base.source)])
        return Document(f"repack eval {self.source}", None, [facts, table])

    def _metrics(self) -> Iterator[tuple[str, str]]:
        for task, metrics in self.results.items():
            for key in metrics:
                metric, _, selection = key.partition(",")
                if selection and not metric.endswith("_stderr"):
                    yield task, key

    def _base_score(self, task: str, key: str) -> object:
        return self.base.results.get(task, {}).get(key) if self.base else None


def _ratio(part: object, whole: object) -> float | None:
    if isinstance(part, int | float) and isinstance(whole, int | float) and whole > 0:
        return part / whole
    return None


def _number(value: object, style: str = ".4f") -> str:
    return format(value, style) if isinstance(value, int | float) else ""
