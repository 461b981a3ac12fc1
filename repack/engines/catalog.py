"""The engines that repack knows."""

from repack.engines.engine import Engine
from repack.engines.releases import SGLANG, VLLM
from repack.engines.sglang import Sglang
from repack.engines.target import Target
from repack.engines.vllm import Vllm

_ENGINES: dict[str, Engine] = {VLLM: Vllm(), SGLANG: Sglang()}


def engine_of(target: Target) -> Engine:
    return _ENGINES[target.release.engine]
