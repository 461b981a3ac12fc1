"""What repack asks of an inference engine. Fusing and sharding are alike in all of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from repack.engines.chips import Chip
from repack.engines.kernels.sharded_layer import ShardedLayer
from repack.engines.problem import Problem
from repack.engines.releases import Release
from repack.engines.target import Target
from repack.model.model import Model


class Host(NamedTuple):
    """One kind of GPU that the model is judged on, and the dtype that it gets there."""

    chip: Chip
    dtype: str
    is_quantized: bool


class Engine(ABC):
    serve_words: ClassVar[tuple[str, ...]]
    """What comes before the model in the command that serves it."""

    @abstractmethod
    def generations(self, release: Release) -> list[Chip]:
        """The chips that the release runs on, oldest first, for a target that names no GPU."""

    @abstractmethod
    def resolve_dtype(self, model: Model, target: Target, chip: Chip) -> str: ...

    @abstractmethod
    def model_problems(self, model: Model, target: Target) -> Iterator[Problem]:
        """What the engine's class for the model refuses or gets wrong, on any GPU."""

    @abstractmethod
    def host_problems(self, model: Model, target: Target, host: Host) -> Iterator[Problem]:
        """What stops the model on one kind of GPU, apart from its layers' kernels."""

    @abstractmethod
    def choose_kernel(self, layer: ShardedLayer) -> str | None:
        """The kernel's short name, or None if there is none. Problems are recorded in `layer`."""

    @abstractmethod
    def spell(self, option: str, values: list[str], target: Target) -> list[str]:
        """One of repack's target options, as the engine's command line has it."""
