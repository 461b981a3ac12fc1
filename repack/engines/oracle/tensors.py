"""Tensors without a GPU or values, and what a loader writes to them."""

import json
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from safetensors.torch import _TYPES

_DTYPES = {"F8_E8M0": torch.float8_e8m0fnu, **_TYPES}
_WRITES = frozenset(("copy_", "fill_", "zero_", "__setitem__"))
_READS = frozenset(("item", "tolist", "cpu", "unique", "allclose", "equal", "__ne__", "ne"))
_DEVICE_OF = torch.Tensor.device.__get__


class Redirect(torch.overrides.TorchFunctionMode):
    """Sends what is meant for the GPU to `device`, and counts the bytes written to each storage.

    Code that reads the values of a meta tensor sees ones.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.reads = 0
        self._written: Counter[int] = Counter()
        self._guessers: set[CodeType] | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.device:
            return self._swap(func(*args, **kwargs))
        if name == "cuda":
            return args[0].to(self.device)
        if func == _DEVICE_OF and _is_taken_for_empty(args[0]):
            return torch.device("cpu")
        if name == "__bool__" and args[0].is_meta and self._guessers is not None:
            self._guessers.add(sys._getframe(1).f_code)
            return False
        if name in _READS:
            self.reads += 1
            args = map(_with_values, args)
        if name in ("full", "arange") and _is_called_by("determine_expert_map"):
            kwargs["device"] = "cpu"  # the loader looks experts up in it
        args = [self._swap(argument) for argument in args]
        result = func(*args, **{key: self._swap(value) for key, value in kwargs.items()})
        if name in _WRITES:
            target = args[0][args[1]] if name == "__setitem__" else args[0]
            self._written[_storage(args[0])] += target.nbytes
        return result

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Loaders check a few values. Those checks get False, and what they raise is no refusal."""
        self._written.clear()
        self._guessers = set()
        try:
            yield
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_code in self._guessers:
                raise RuntimeError(f"a check read a meta tensor: {error}") from None
            raise
        finally:
            self._guessers = None

    def shortfalls(self, model: torch.nn.Module) -> Iterator[tuple[str, bool]]:
        """Each parameter that was not written in full, and whether any of it was."""
        for name, parameter in model.named_parameters():
            count = self._written[_storage(parameter)]
            # A layer with too few inputs for one word or one group gets an empty tensor.
            if count < parameter.nbytes or (name.endswith((".qweight", ".scales")) and not count):
                yield name, count > 0

    def _swap(self, value: Any) -> Any:
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self.device if is_gpu else value


def header_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of the stored shapes and dtypes. Loaders read single scales, so those are real."""
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items()):
            tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
            yield name, _with_values(tensor) if tensor.numel() <= 2 else tensor


def _is_taken_for_empty(parameter: torch.Tensor) -> bool:
    """The Transformers backend makes each meta parameter anew, which would drop its loader."""
    return hasattr(parameter, "weight_loader") and _is_called_by("_init_parameters")


def _is_called_by(function: str) -> bool:
    callers = islice(traceback.walk_stack(sys._getframe(1)), 4)
    return any(frame.f_code.co_name == function for frame, _ in callers)


def _with_values(value: Any) -> Any:
    return torch.ones_like(value, device="cpu") if getattr(value, "is_meta", False) else value


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
