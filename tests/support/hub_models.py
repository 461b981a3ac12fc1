"""The files of repos to push to the stand-in Hub."""

from tests.support.paths import CHECKPOINTS
from tests.support.stand_in_hub import files_of


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


HEALTHY = without(files_of(CHECKPOINTS / "ct-w4a16-g128-sym"), "expected.json")
BROKEN = HEALTHY | {"model.safetensors": HEALTHY["model.safetensors"][:-1]}
SHARDED = without(files_of(CHECKPOINTS / "ct-w4a16-sharded"), "expected.json")
