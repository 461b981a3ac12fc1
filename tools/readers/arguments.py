"""Prints what the compressed-tensors on the path accepts, for `tools.readers.releases`."""

import itertools
import json
import re
import sys
import warnings
from enum import Enum
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

import torch

from repack.engines.readers.tables import GRID
from tools.readers.tables import Json, accepted, succeeds


def import_arguments() -> ModuleType:
    """Only this module: the packages around it want the libraries of their day."""
    for name in ("", ".quantization", ".utils"):
        package = sys.modules[f"compressed_tensors{name}"] = ModuleType(f"compressed_tensors{name}")
        package.__path__ = [f"{sys.argv[1]}/compressed_tensors{name.replace('.', '/')}"]
    sys.modules.setdefault("frozendict", MagicMock())  # one release's helpers import it
    package.Aliasable = getattr(
        import_module("compressed_tensors.utils.helpers"), "Aliasable", None
    )
    return import_module("compressed_tensors.quantization.quant_args")


def refusal(arguments: type, scheme: Json) -> tuple[tuple[object, ...], str] | None:
    """The setting that it blames, if it names one, and its words."""
    try:
        arguments(**scheme)
    except ValueError as error:
        first = error.errors()[0]
        return first["loc"], first["msg"].removeprefix("Value error, ").partition("\n")[0]
    return None


def accepted_values(arguments: type, key: str, words: list[str]) -> Json | None:
    def validate(value: object) -> None:
        """A clash with another setting is for the grid to record."""
        if (found := refusal(arguments, {key: value})) and found[0]:
            raise ValueError(found[1])

    return accepted(validate, words)


def main() -> None:
    warnings.simplefilter("ignore")
    quant_args = import_arguments()
    arguments = quant_args.QuantizationArgs
    enums = [e for e in vars(quant_args).values() if isinstance(e, type) and issubclass(e, Enum)]
    words = [member.value for enum in enums for member in enum]
    words += [word.upper() for word in words]
    dtypes = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
    words += ["128x128", *dtypes, *(f"torch.{name}" for name in dtypes)]

    points = (dict(zip(GRID, point, strict=True)) for point in itertools.product(*GRID.values()))
    schemes = (
        {key: value for key, value in point.items() if value is not None} for point in points
    )
    found = [refusal(arguments, scheme) for scheme in schemes]
    messages = [
        each and re.sub(r"<?Quantization\w+\.(\w+)(: '\w+'>)?", r"\1", each[1]) for each in found
    ]
    refusals = list(dict.fromkeys(filter(None, messages)))
    row = {
        "accepted": {key: accepted_values(arguments, key, words) for key in arguments.model_fields},
        "forbids_other_keys": not succeeds(arguments, no_such_key=1),
        "refusals": refusals,
        "outcomes": [refusals.index(message) + 1 if message else 0 for message in messages],
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
