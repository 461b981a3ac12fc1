"""An engine's answer about one model, cut down to what a profile keeps."""

from repack.engines.chips import Chip
from repack.engines.profiles.profile import Observation
from tools.engines.answers import Answers
from tools.engines.case import Case

LONGEST_ERROR = 160


def observe(answers: Answers, chip: Chip, **case: object) -> Observation | None:
    answer = answers.ask(Case(chip=chip.name, **case)).answer
    # A key that a library forbids is a fault of that config, and rules of their own judge it.
    if answer.fell_short or "Extra inputs" in (answer.error or ""):
        return None
    if answer.error:
        first_line = answer.error.strip().partition("\n")[0]
        return Observation(error=first_line[:LONGEST_ERROR].strip())
    if answer.misfits:
        return None  # it loads, and only a kernel would show whether it is right
    if answer.unloaded:
        return Observation(unloaded=answer.unloaded[0])
    kernels = answer.kernels.get("experts") or answer.kernels.get("down", ())
    return Observation(kernel="+".join(kernels))
