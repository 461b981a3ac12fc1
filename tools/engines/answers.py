"""Puts cases to one release, and keeps its answers, so that a change of a rule costs it no time.

They lie beside the release's environment. Delete them after a change to the oracle.
"""

from contextlib import ExitStack
from pathlib import Path

import msgspec

from repack.engines.chips import CHIPS
from repack.engines.oracle.client import Answer, Oracle
from repack.engines.releases import Release
from tools.engines.case import Case
from tools.engines.environment import python_of


class Trial(msgspec.Struct, frozen=True, omit_defaults=True):
    case: Case
    answer: Answer
    is_alone: bool = False
    """The process had seen no other model, which can leave settings behind."""


class Answers(ExitStack):
    """The engine starts anew for each change of chip, so ask in the order of chips."""

    def __init__(self, release: Release, base_python: str, environments: Path, scratch: Path):
        super().__init__()
        self.release, self.scratch = release, scratch
        self.python = python_of(release, base_python, environments)
        self._file = environments / f"{release.engine}-{release.number}.jsonl"
        environments.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        kept = msgspec.json.Decoder(Trial).decode_lines(self._file.read_bytes())
        self.trials = {msgspec.json.encode(trial.case): trial for trial in kept}
        self._host: tuple[str, bool] | None = None

    def ask(self, case: Case, *, alone: bool = False) -> Trial:
        key = msgspec.json.encode(case)
        if key not in self.trials or (alone and not self.trials[key].is_alone):
            is_new = alone or self._host != (case.chip, case.cuda_toolkit)
            if is_new:
                self._restart(case)
            self.trials[key] = Trial(case, self._oracle.ask(case.request(self.scratch)), is_new)
            with self._file.open("ab") as file:
                file.write(msgspec.json.encode(self.trials[key]) + b"\n")
        return self.trials[key]

    def _restart(self, case: Case) -> None:
        self.close()
        self._host = case.chip, case.cuda_toolkit
        oracle = Oracle(self.python, self.release.engine, CHIPS[case.chip], case.cuda_toolkit)
        self._oracle = self.enter_context(oracle)
