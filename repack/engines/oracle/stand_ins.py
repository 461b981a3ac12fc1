"""What takes the place of the GPU, the network and the other ranks, for any engine."""

import os
import re
import sys
from collections.abc import Collection
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

_NETWORK_EVENTS = frozenset(
    f"socket.{call}"
    for call in ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr")
)
_STAND_IN_ERRORS = re.compile(
    r"with CUDA enabled|Mock|StandIn|SimpleNamespace|_C::|_OpNamespace|NVML|the oracle stays"
    r"|Cannot access accelerator|'function' object|no NVIDIA driver|No (CUDA|HIP) GPUs|'_cuda_"
    r"|SymmetricMemory|group is not initialized|no overload name|CPUAllocator|expected device"
    r"|meta tensor|from the '(CPU|Meta)' backend|torch\.meta|register_meta|WorkspaceManager"
    r"|incomplete metadata|Can't load (\w+ )?(processor|extractor|tokenizer)",
    re.IGNORECASE,
)
_MODEL_FILES = re.compile(r"(config\.json|params\.json|\.(safetensors|bin|pt|pth|gguf))$")
_allowed_folders: list[Path] = []


def is_stand_in_error(error: BaseException) -> bool:
    """Whether this host or a stand-in is the cause, and not the checkpoint."""
    lacks_module = isinstance(error, ImportError) and (error.name or "install" in str(error))
    is_of_host = isinstance(error, MemoryError | RecursionError)
    return bool(lacks_module or is_of_host or _STAND_IN_ERRORS.search(str(error)))


def isolate() -> None:
    """Shut out the network, and this host's own GPUs and compilers. Call it before any import."""
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="", CUDA_HOME=os.devnull)
    for name in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        os.environ.pop(name, None)
    sys.addaudithook(_refuse_network)


def _refuse_network(event: str, _: object) -> None:
    if event in _NETWORK_EVENTS:
        raise OSError("the oracle stays offline")


def confine_to(folder: str) -> None:
    """A config can name another model by its path. Refuse to open that model's files."""
    if not _allowed_folders:
        sys.addaudithook(_refuse_other_models)
    _allowed_folders[:] = (Path(each).resolve() for each in (folder, *sys.path))


def _refuse_other_models(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _MODEL_FILES.search(name := str(arguments[0])):
        path = Path(name).parent.resolve()
        if not any(path.is_relative_to(folder) for folder in _allowed_folders):
            raise OSError(f"the oracle stays in the model's folder, and does not open {name}")


def pretend_card(chip: str, capability: int) -> SimpleNamespace:
    import torch

    major, minor = divmod(capability, 10)
    card = SimpleNamespace(name=chip, gcnArchName=chip, major=major, minor=minor)
    card.total_memory, card.multi_processor_count = 80 << 30, 108
    card.sm_version, card.is_ppu, card.is_integrated = capability, False, False
    cuda: Any = torch.cuda
    cuda.get_device_capability = lambda device=None: (major, minor)
    cuda.get_device_properties = lambda device=None: card
    cuda.get_device_name = lambda device=None: card.name
    cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    cuda.Stream = cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
    return card


def process_group(size: int, index: int) -> SimpleNamespace:
    """One rank's view of a group of ranks, which never has to communicate."""
    ranks = SimpleNamespace(size=lambda: size, rank=lambda: index)
    return SimpleNamespace(
        world_size=size,
        rank=index,
        rank_in_group=index,
        ranks=list(range(size)),
        is_first_rank=index == 0,
        is_last_rank=index == size - 1,
        device="cuda",
        device_group=ranks,
        cpu_group=ranks,
        **dict.fromkeys(("device_communicator", "ca_comm", "pynccl_comm")),
    )


class StandIn(MagicMock):
    """Something that only a GPU host has. What follows a call to it rests on a made-up result."""

    calls = 0

    def _increment_mock_call(self, /, *_: Any, **__: Any) -> None:
        StandIn.calls += 1


class Stub(ModuleType):
    """A package that has every name."""

    __version__ = "99.0.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, StandIn(name=f"Mock {self.__name__}.{name}", __name__=name))
        return getattr(self, name)


class StubFinder(MetaPathFinder, Loader):
    """Imports a stub for each of these packages, and for anything inside them."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_stubbed = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if is_stubbed else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
