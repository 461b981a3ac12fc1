"""The result of `eval`."""

from dataclasses import dataclass

from repack.checkpoint.json_file import Json
from repack.report.document import Document, Table, Toned
from repack.report.result import SCHEMA, Result


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    source: str
    results: Json
    """lm-eval's metrics for each task, under its own keys."""

    def to_dict(self) -> Json:
        return {"schema": SCHEMA, "source": self.source, "results": self.results}

    def document(self) -> Document:
        rows = []
        for task, metrics in self.results.items():
            for key, value in metrics.items():
                metric, _, selection = key.partition(",")
                if selection and not metric.endswith("_stderr"):
                    error = metrics.get(f"{metric}_stderr,{selection}")
                    label = metric if selection == "none" else f"{metric} ({selection})"
                    rows.append(
                        [Toned(text) for text in (task, label, _number(value), _number(error))]
                    )
        table = Table("", ["Task", "Metric", "Value", "Standard error"], rows)
        return Document(f"repack eval {self.source}", None, [table])


def _number(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else ""
