"""A problem as a report shows it: judged for a target, and with a remedy."""

from dataclasses import dataclass
from typing import Literal

from repack.checkpoint.json_file import Json
from repack.engines.problem import Blame, Consequence, Severity, Verdict
from repack.model.needs import Need

Stage = Literal["headers", "weights", "probe"]

STAGES: tuple[Stage, ...] = ("headers", "weights", "probe")


@dataclass(frozen=True)
class Finding:
    code: str
    consequence: Consequence
    verdict: Verdict
    """The best that the checkpoint can get while it has this finding."""

    message: str
    modules: tuple[str, ...]
    remedy: str
    blame: Blame
    stage: Stage
    needs: tuple[Need, ...] = ()
    """What `fix` must do, all of it, to repair this."""

    predicted: bool = False
    """It comes from the engine's prediction, which the planner asks again for every draft."""

    @property
    def severity(self) -> Severity:
        return "error" if self.verdict == "fail" else "warning"

    def to_dict(self) -> Json:
        return {
            "code": self.code,
            "severity": self.severity,
            "consequence": self.consequence.value,
            "message": self.message,
            "modules": list(self.modules),
            "remedy": self.remedy,
            "blame": self.blame,
            "stage": self.stage,
        }
