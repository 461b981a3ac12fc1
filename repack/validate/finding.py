"""One cause of trouble, however many modules it touches."""

from dataclasses import dataclass
from typing import Literal

from repack.checkpoint.json_file import Json
from repack.model.needs import Need

Severity = Literal["error", "warning"]
Blame = Literal["checkpoint", "target"]
Stage = Literal["headers", "weights", "probe"]

STAGES: tuple[Stage, ...] = ("headers", "weights", "probe")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    modules: tuple[str, ...]
    remedy: str
    blame: Blame
    stage: Stage
    needs: tuple[Need, ...] = ()
    """What `fix` must do, all of it, to cure this. An engine's needs stay in its prediction."""

    def to_dict(self) -> Json:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "modules": list(self.modules),
            "remedy": self.remedy,
            "blame": self.blame,
            "stage": self.stage,
        }
