"""lm-eval's own tasks and metrics, on any format that repack reads."""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from repack import wording
from repack.checkpoint.json_file import Json
from repack.errors import MissingExtraError, UsageError
from repack.model.model import Model
from repack.runtime.device import find_device
from repack.runtime.library import calling_library
from repack.runtime.runtime import open_runtime
from repack.runtime.tokenizer import Tokenizer
from repack.workers import Progress, no_progress

TASK_SUFFIXES = (".yaml", ".yml")


def evaluate(
    model: Model,
    tasks: Sequence[str],
    *,
    include_path: str | os.PathLike[str] | None = None,
    limit: float | None = None,
    num_fewshot: int | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> Json:
    """lm-eval's results, as JSON values. A task is a name that it knows, or a YAML file."""
    if importlib.util.find_spec("lm_eval") is None:
        raise MissingExtraError("repack eval", "eval")
    if limit is not None and not limit > 0:
        raise UsageError(f"--limit must be positive, not {limit}")
    if num_fewshot is not None and num_fewshot < 0:
        raise UsageError(f"--num-fewshot must not be negative, and it is {num_fewshot}")
    manager = _find_tasks(tasks, include_path)

    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from repack.runtime.harness import StreamedLM

    with open_runtime(model, find_device(device)) as runtime:
        tokenizer = Tokenizer(model, runtime.config)
        failure = f"lm-eval cannot run {wording.listing(tasks)}"
        with calling_library(failure), redirect_stdout(sys.stderr):  # its metrics print
            results = simple_evaluate(
                model=StreamedLM(runtime, tokenizer, progress),
                tasks=list(tasks),
                task_manager=manager,
                limit=limit,
                num_fewshot=num_fewshot,
                log_samples=False,
            )
    report: Json = json.loads(json.dumps(results, default=handle_non_serializable))
    return report


def _find_tasks(tasks: Sequence[str], include_path: str | os.PathLike[str] | None) -> Any:
    from lm_eval.tasks import TaskManager

    if not tasks:
        raise UsageError("--tasks names no task")
    if include_path is not None and not Path(include_path).is_dir():
        raise UsageError(f"--include-path {os.fspath(include_path)}: no such folder")
    files = {task for task in tasks if task.endswith(TASK_SUFFIXES)}
    for file in sorted(files):
        if not Path(file).is_file():
            raise UsageError(f"--tasks {file}: no such file")
    # Indexing the bundled tasks takes many seconds, so first try without them.
    for include_defaults in (False, True):
        with calling_library("lm-eval cannot read the tasks", UsageError):
            manager = TaskManager(include_path=include_path, include_defaults=include_defaults)
        unknown = [task for task in tasks if task not in {*files, *manager.all_tasks}]
        if not unknown and (include_defaults or not manager.all_groups):  # a group may need them
            return manager
    raise UsageError(f"lm-eval has no task named {wording.listing(unknown, 'or')}")
