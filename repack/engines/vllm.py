"""vLLM. Its CUDA kernels are chosen by rules, and its ROCm kernels by the release's profile."""

from collections.abc import Iterator

from repack.engines import features
from repack.engines.chips import GENERATIONS, Chip
from repack.engines.engine import Engine, Host
from repack.engines.hosts import TURING, dtype_problems, gpu_problems, resolve_dtype
from repack.engines.kernels import choose, rocm
from repack.engines.kernels.sharded_layer import HOPPER, ShardedLayer
from repack.engines.model_class import class_problems, gpu_refusals
from repack.engines.problem import Problem
from repack.engines.releases import Release
from repack.engines.target import Target
from repack.model.model import Model

_VOLTA = 70
_FLAGS = {"--tp": "--tensor-parallel-size", "--expert-parallel": "--enable-expert-parallel"}


class Vllm(Engine):
    serve_words = ("vllm", "serve")

    def generations(self, release: Release) -> list[Chip]:
        oldest = _VOLTA if release.has(features.PASCAL_AND_VOLTA) else TURING
        chips = [chip for chip in GENERATIONS if chip.capability >= oldest]
        if release.has(features.HOPPER_AND_OLDER_ONLY):
            return [chip for chip in chips if chip.capability <= HOPPER]
        return chips

    def resolve_dtype(self, model: Model, target: Target, chip: Chip) -> str:
        return resolve_dtype(model, target, chip)

    def model_problems(self, model: Model, target: Target) -> Iterator[Problem]:
        return class_problems(model, target)

    def host_problems(self, model: Model, target: Target, host: Host) -> Iterator[Problem]:
        chip, dtype, is_quantized = host
        yield from dtype_problems(model, target, chip, dtype, is_quantized=is_quantized)
        if chip.platform == "CUDA":
            yield from gpu_refusals(model, chip.capability)
            yield from gpu_problems(model, target, chip.capability, is_quantized=is_quantized)

    def choose_kernel(self, layer: ShardedLayer) -> str | None:
        is_cuda = layer.chip.platform == "CUDA"
        return choose.choose_kernel(layer) if is_cuda else rocm.choose_kernel(layer)

    def spell(self, option: str, values: list[str], target: Target) -> list[str]:
        return [_FLAGS.get(option, option), *values]
