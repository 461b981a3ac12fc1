"""What the comparison with the base covered, and each module's error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from repack import wording
from repack.checkpoint.json_file import Json


class Reason(StrEnum):
    """Why some modules cannot be compared."""

    ROTATED = "they were rotated"
    RETRAINED = "the model was retrained"
    OTHER_BASE = "they are unrelated to it"
    NOT_IN_BASE = "it has no module of that name and shape"
    UNPAIRED = "no module of that name and shape can be read from it"
    UNEXPLAINED = "every quantized one is unrelated to the base's, although no rotation shows"
    REORDERED = "their channels may have been reordered, which only a folder can show"
    SCATTERED = "their format has no rows that a range request could fetch"
    RATE_LIMIT = "sampling every expert would pass the Hub's rate limit"

    @property
    def is_incomplete(self) -> bool:
        """Whether they should have been, so that the check cannot pass."""
        return self not in (Reason.ROTATED, Reason.RETRAINED, Reason.OTHER_BASE, Reason.NOT_IN_BASE)

    def sentence(self, names: list[str]) -> str:
        return f"{wording.count(len(names), 'module')} cannot be compared with the base, as {self}"


@dataclass(frozen=True)
class BaseComparison:
    errors: Mapping[str, float] = field(default_factory=dict)
    """Each compared module's relative error in its sample, once smoothing is undone."""

    vectors: int = 0
    not_compared: Mapping[Reason, list[str]] = field(default_factory=dict)
    fetched_bytes: int = 0
    is_trained_further: bool = False

    @property
    def typical_error(self) -> float | None:
        errors = sorted(error for error in self.errors.values() if error > 0)
        return errors[len(errors) // 2] if errors else None

    def summary(self) -> str:
        if not (self.errors or self.vectors):
            return "cannot be compared"
        counts = wording.count(len(self.errors), "module"), wording.count(self.vectors, "vector")
        words = f"{counts[0]} and {counts[1]} compared by samples"
        if error := self.typical_error:
            words += f", with a median error of {error:.1%}"
        return words + (
            f" ({wording.size(self.fetched_bytes)} fetched)" if self.fetched_bytes else ""
        )

    def notes(self) -> list[str]:
        """The other reasons are findings."""
        notes = [
            f"{reason.sentence(names)}: {wording.places(names)}."
            for reason, names in self.not_compared.items()
            if not reason.is_incomplete
        ]
        if self.is_trained_further:
            notes.append(
                "This model was trained further than its base, so their sizes cannot be compared. "
                "Only zeroed, misplaced and unrelated weights were looked for."
            )
        return notes

    def to_dict(self) -> Json:
        return {
            "relative_errors": dict(self.errors),
            "vectors": self.vectors,
            "not_compared": {reason.value: names for reason, names in self.not_compared.items()},
            "fetched_bytes": self.fetched_bytes,
            "trained_further": self.is_trained_further,
        }
