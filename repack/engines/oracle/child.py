"""The program that the engine's Python runs.

    child.py ENGINE CHIP CAPABILITY [--cuda-toolkit] < requests.jsonl > answers.jsonl

`client.Request` and `client.Answer` describe the lines. An engine keeps what it learns about the
GPU, so each chip takes a process of its own.
"""

import gc
import json
import os
import sys
import traceback
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_FOLDER = Path(__file__).resolve().parent
_DEFAULTS = {
    "tp": 1,
    "dtype": "auto",
    "quantization": None,
    "expert_parallel": False,
    "reads_values": False,
}


def answer(steps: ModuleType, request: dict[str, Any]) -> dict[str, Any]:
    from repack.engines.oracle.stand_ins import confine_to

    found: dict[str, Any] = {"stage": None}  # None while the oracle's own code runs
    confine_to(request["path"])
    try:
        steps.run(_DEFAULTS | request, found)
    except Exception as error:
        found |= describe_error(error, request["path"])
        found["fell_short"] |= found["stage"] is None
    return found


def describe_error(raised: BaseException, folder: str) -> dict[str, Any]:
    from repack.engines.oracle.stand_ins import is_stand_in_error

    error = _first_cause(raised)
    frames = traceback.extract_tb(error.__traceback__)
    *_, origin = (frame for frame in frames if frame.name != "__torch_function__")
    return {
        "error": f"{type(error).__name__}: {error}".removesuffix(": ").replace(folder, "MODEL"),
        "where": f"{Path(origin.filename).name}:{origin.name}",
        "fell_short": Path(origin.filename).parent == _FOLDER or is_stand_in_error(error),
    }


def _first_cause(error: BaseException) -> BaseException:
    """pydantic wraps whatever a config class raises."""
    details = error.errors()[0] if callable(getattr(error, "errors", None)) else {}  # type: ignore[attr-defined]
    cause = details.get("ctx", {}).get("error")
    return cause if isinstance(cause, BaseException) and cause.__traceback__ else error


def _import_repack() -> None:
    """Its folder cannot go on the path: what is installed beside it would hide the engine's own."""
    spec = spec_from_file_location("repack", _FOLDER.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["repack"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repack"])


def main(engine: str, chip: str, capability: str, *flags: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print
    gc.disable()  # collecting would take a quarter of the time that the imports do
    sys.path.remove(str(_FOLDER))
    _import_repack()
    host = import_module(f"repack.engines.oracle.{engine}_host")
    host.pretend(chip, int(capability), has_toolkit="--cuda-toolkit" in flags)
    steps = import_module(f"repack.engines.oracle.{engine}_steps")
    gc.freeze()
    gc.enable()
    environment = dict(os.environ)
    for line in sys.stdin:
        os.environ.clear()  # older releases note there which attention backend a model got
        os.environ.update(environment)
        print(json.dumps(answer(steps, json.loads(line))), file=answers)
    os._exit(0)  # torch takes a second to unload


if __name__ == "__main__":
    main(*sys.argv[1:])
