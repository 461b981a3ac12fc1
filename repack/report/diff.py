"""The result of `diff`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from repack import wording
from repack.checkpoint.json_file import Json
from repack.report.document import Bullets, Document, Plot, Table, Toned
from repack.report.plot import by_layer
from repack.report.result import STAMP, Result
from repack.rewrite.proof.comparison import Comparison
from repack.rewrite.proof.measure import Difference


@dataclass(frozen=True, repr=False)
class Diff(Result):
    a: str
    b: str
    comparison: Comparison

    @property
    def same(self) -> bool:
        return self.comparison.same

    @property
    def differences(self) -> Mapping[str, Difference]:
        """The modules and tensors whose values differ, by name."""
        return {n: d for n, d in self.comparison.differences.items() if d.matters}

    @property
    def settings(self) -> Mapping[str, tuple[object, object]]:
        """What differs in the configs, the tokenizers and the templates, with both values."""
        return self.comparison.settings

    def to_dict(self) -> Json:
        return {
            **STAMP,
            "a": self.a,
            "b": self.b,
            "same": self.same,
            "compared": self.comparison.compared,
            "differences": [
                {
                    "name": name,
                    "reason": difference.reason,
                    "relative_error": difference.relative_error,
                    "largest_error": difference.largest_error,
                }
                for name, difference in self.differences.items()
            ],
            "settings": {key: list(values) for key, values in self.settings.items()},
        }

    def document(self) -> Document:
        compared, settings = self.comparison.compared, self.settings
        verdict = Toned(
            f"SAME: all {compared:,} modules and tensors hold the same values, and the configs, "
            "tokenizers and chat templates agree.",
            "good",
        )
        if not self.same:
            tally = f"{len(self.differences):,} of {compared:,} modules and tensors"
            if settings:
                tally += f", and {wording.count(len(settings), 'setting')}"
            verdict = Toned(f"DIFFERENT: {tally}.", "bad")
        by_reason = defaultdict(list)
        for name, difference in self.differences.items():
            if not difference.relative_error:
                by_reason[difference.reason].append(name)
        others = [f"{wording.places(names)}: {reason}" for reason, names in by_reason.items()]
        others += [f"{key}: {first} against {second}" for key, (first, second) in settings.items()]
        blocks = (
            error_table(self.comparison, "Relative error"),
            Bullets("Other differences", others),
        )
        return Document(f"repack diff {self.a} {self.b}", verdict, blocks)

    def page_blocks(self) -> list[Plot]:
        return [error_plot(self.comparison)]


def error_table(comparison: Comparison, title: str) -> Table:
    """One row for each kind of module, with its worst member."""
    errors, rows = _relative_errors(comparison), []
    for names in wording.module_families(errors).values():
        worst = max(names, key=errors.__getitem__)
        mean = sum(errors[name] for name in names) / len(names)
        cells = str(len(names)), f"{mean:.3%}", f"{errors[worst]:.3%}", worst
        rows.append([Toned(cell) for cell in cells])
    key = ["--json gives every module."] if len(errors) > len(rows) else []
    return Table(title, ["Modules", "Mean", "Worst", "Worst module"], rows, key)


def error_plot(comparison: Comparison) -> Plot:
    return Plot("Relative error by layer", by_layer(_relative_errors(comparison)), is_share=True)


def _relative_errors(comparison: Comparison) -> dict[str, float]:
    differences = comparison.differences.items()
    return {name: found.relative_error for name, found in differences if found.relative_error}
