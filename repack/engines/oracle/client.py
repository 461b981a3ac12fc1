"""Starts the oracle under an engine's Python, and puts checkpoints to it."""

import os
import re
import site
import subprocess
import tempfile
import threading
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

import msgspec

from repack.engines.chips import Chip

SECONDS_FOR_AN_ANSWER = 600
_CHILD = Path(__file__).with_name("child.py")
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_CACHES = ("HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT")
_SECRETS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH")


class Request(msgspec.Struct, frozen=True):
    path: str
    tp: int = 1
    dtype: str = "auto"
    quantization: str | None = None
    expert_parallel: bool = False
    reads_values: bool = False
    """The engine picks and reads the files itself. Otherwise it gets empty tensors."""


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    error: str | None = None
    stage: Literal["config", "construct", "load", "prepare"] | None = None
    where: str = ""
    """The file and the function that raised the error."""

    fell_short: bool = False
    """The error is the oracle's own, and says nothing about the checkpoint."""

    dtype: str | None = None
    kernels: dict[str, list[str]] = {}
    """The engine's classes for each fused role."""

    unloaded: list[str] = []
    """Parameters that the loader left empty, in whole or in part, without an error."""

    misfits: dict[str, str] = {}
    """Layers that were built, though a rank's share cuts through a scale's group."""

    untiled: dict[str, str] = {}
    """Layers that were handed to a kernel whose compiled code refuses their shape."""

    @property
    def fault(self) -> str:
        """Why the engine does not serve the model rightly, if it does not."""
        silent = {"untiled": self.untiled, "misfits": self.misfits, "unloaded": self.unloaded}
        return self.error or "; ".join(f"{kind}: {each}" for kind, each in silent.items() if each)

    @property
    def is_sound(self) -> bool:
        return not self.fault


class Oracle:
    """An engine that believes that it has one kind of GPU. It starts with the first question."""

    def __init__(self, python: str, engine: str, chip: Chip, has_toolkit: bool = False) -> None:
        program = os.path.expanduser(python)  # noqa: PTH111 (it may be a bare name)
        self._command = [program, str(_CHILD), engine, chip.name, str(chip.capability)]
        self._command += ["--cuda-toolkit"] if has_toolkit else []
        self._home = tempfile.TemporaryDirectory(prefix="repack-oracle-")
        self._log = Path(self._home.name, "log")
        self._child: subprocess.Popen[bytes] | None = None
        self._has_answered = False
        self._failure: Answer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stop()
        self._home.cleanup()

    def ask(self, request: Request) -> Answer:
        """A child that dies is replaced, unless none has ever answered."""
        if self._failure and not self._has_answered:
            return self._failure
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout
        deadline = threading.Timer(SECONDS_FOR_AN_ANSWER, child.kill)
        deadline.start()
        try:
            child.stdin.write(msgspec.json.encode(request) + b"\n")
            child.stdin.flush()
            answer = msgspec.json.decode(child.stdout.readline(), type=Answer)
            self._has_answered = True
            return answer
        except (BrokenPipeError, msgspec.DecodeError):
            self._stop()
            log = self._log.read_text(errors="replace").strip()
            *_, last_words = _EXCEPTION.findall(log) or log.splitlines() or [""]
            reason = "it ran out of time" if deadline.finished.is_set() else last_words
            self._failure = Answer(error=reason or "the process ended", fell_short=True)
            return self._failure
        finally:
            deadline.cancel()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {key: value for key, value in os.environ.items() if key not in _SECRETS}
        environment["PYTHONUSERBASE"] = site.getuserbase()  # it would follow HOME
        environment |= dict.fromkeys(_CACHES, self._home.name) | {"OMP_NUM_THREADS": "1"}
        with self._log.open("wb") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
            )

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.communicate()
