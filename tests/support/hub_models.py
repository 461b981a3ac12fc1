"""The files of repos to push to the stand-in Hub."""

from tests.support.paths import CHECKPOINTS
from tests.support.stand_in_hub import files_of

HEALTHY = files_of(CHECKPOINTS / "ct-w4a16-g128-sym")
BROKEN = HEALTHY | {"model.safetensors": HEALTHY["model.safetensors"][:-1]}
SHARDED = files_of(CHECKPOINTS / "ct-w4a16-sharded")


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}
