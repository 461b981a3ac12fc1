"""What the header rules look at."""

from dataclasses import dataclass
from functools import cached_property

from repack.engines.memory.budget import Memory, plan_memory
from repack.engines.predict import Prediction, predict
from repack.engines.target import Target
from repack.model.model import Model
from repack.validate.rule import RuleSet


@dataclass
class Subject:
    model: Model
    target: Target
    base: Model | None = None
    """The model before it was quantized, if the user named it."""

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.model, self.target)

    @cached_property
    def memory(self) -> Memory | None:
        if not self.model.modules:  # a lone config of an unknown architecture has no size
            return None
        return plan_memory(self.model, self.target, self.prediction.dtype)


config_rule = RuleSet[Subject]("headers")
"""Rules that hold for a lone config.json too."""

header_rule = RuleSet[Subject]("headers")
"""Rules that need the checkpoint's other files."""
