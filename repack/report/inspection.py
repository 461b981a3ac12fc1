"""The result of `inspect`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from repack import wording
from repack.checkpoint.json_file import Json
from repack.engines.target import Target
from repack.model.model import Model
from repack.report.document import Block, Bullets, Document, Facts, Table, Tone, Toned
from repack.report.result import STAMP, Result
from repack.report.summary import ModuleKind, describe_geometry
from repack.rewrite.support_matrix import Cell, Status
from repack.validate.finding import Finding

_TONES: dict[Status, Tone] = {"runs": "good", "no": "bad", "unknown": "plain"}
_KEY = {
    "fixable": "`repack fix` can make it run, exactly",
    "lossy fix": "`repack fix` needs --allow-lossy",
    "too big": "it does not fit in that GPU's memory",
}


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    model: Model
    target: Target
    kinds: Sequence[ModuleKind]
    cells: Sequence[Cell]
    errors: Sequence[Finding]
    """What is wrong with the checkpoint's headers, whatever the target."""

    @property
    def format(self) -> str:
        return self.model.unknown_format or self.model.method.name

    @property
    def parameters(self) -> int:
        return sum(kind.weights for kind in self.kinds)

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(kind.nbytes for kind in self.kinds) / max(self.parameters, 1)

    def to_dict(self) -> Json:
        return {
            **STAMP,
            "source": self.model.label,
            "model_type": self.model.config.get("model_type"),
            "format": self.format,
            "parameters": self.parameters,
            "bits_per_weight": self.bits_per_weight,
            "modules": [
                {
                    "roles": kind.roles,
                    "count": kind.modules,
                    "format": kind.encoding.format,
                    "weights": kind.encoding.weights and vars(kind.encoding.weights),
                    "activations": kind.encoding.activations and vars(kind.encoding.activations),
                    "sparsity": kind.encoding.sparsity,
                    "bits_per_weight": kind.bits_per_weight,
                }
                for kind in self.kinds
            ],
            "release": self.target.release.number,
            "targets": [
                {
                    "gpu": cell.gpu.name,
                    "tp": cell.tp,
                    "status": cell.status,
                    "lossy": cell.is_lossy,
                    "kernels": cell.kernels,
                    "weight_bytes_per_gpu": cell.weight_bytes,
                    "fits": cell.fits,
                }
                for cell in self.cells
            ],
            "findings": [finding.to_dict() for finding in self.errors],
        }

    def document(self) -> Document:
        model = self.model
        facts = [
            ("model", f"{model.config.get('model_type', 'no type')}: {describe_geometry(model)}"),
            ("format", self.format),
        ]
        if self.parameters:
            facts.append(
                ("weights", f"{self.parameters:,}, at {self.bits_per_weight:.2f} bits each")
            )
        if model.method.kv_scheme:
            facts.append(("KV cache", str(model.method.kv_scheme)))
        kinds = [
            f"{', '.join(kind.roles)} ({wording.count(kind.modules, 'module')}): "
            f"{kind.encoding}; {kind.bits_per_weight:.2f} bits per weight"
            for kind in self.kinds
        ]
        blocks: list[Block] = [Facts(facts), Bullets("Modules", kinds), *self.errors]
        return Document(
            f"repack inspect {model.label}", None, [*blocks, grid(self.cells, self.target)]
        )


def grid(cells: Sequence[Cell], target: Target) -> Table:
    tp_sizes = list(dict.fromkeys(cell.tp for cell in cells))
    rows = []
    for gpu in dict.fromkeys(cell.gpu for cell in cells):
        own = [cell for cell in cells if cell.gpu == gpu]
        kernels = Counter(
            k for cell in own for each in cell.kernels.values() for k in each.split("+")
        )
        names = ", ".join(name for name, _ in kernels.most_common())
        rows.append([Toned(gpu.name), *map(_status, own), Toned(names)])
    sizes = (min(c.weight_bytes for c in cells if c.tp == tp) for tp in tp_sizes)
    if any(cell.weight_bytes for cell in cells):
        rows.append([Toned("Per GPU"), *(Toned(wording.size(size)) for size in sizes), Toned("")])
    header = ["GPU", *(f"TP {tp}" for tp in tp_sizes), "Kernels"]
    used = {cell.text for row in rows for cell in row}
    key = [f"{word.capitalize()}: {meaning}." for word, meaning in _KEY.items() if word in used]
    return Table(f"Where it runs on {target.release}", header, rows, key)


def _status(cell: Cell) -> Toned:
    if cell.fits is False and cell.status != "no":
        return Toned("too big", "bad")
    return Toned("lossy fix" if cell.is_lossy else cell.status, _TONES.get(cell.status, "warn"))
