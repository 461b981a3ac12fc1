"""A checkpoint's chat template, run by Jinja in a child process with limited time and memory."""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from repack import wording
from repack.checkpoint.json_file import Json

SECONDS = 2
MEMORY_BYTES = 256 << 20
_SANDBOX = Path(__file__).with_name("template_sandbox.py")


class Rendering(NamedTuple):
    text: str = ""
    fault: str | None = None
    """What went wrong, as the end of a sentence that begins "The chat template"."""

    is_meant: bool = False
    """The template raised the fault itself, as one does that wants a system message."""


def render_chats(template: str, chats: list[list[Json]], variables: Json) -> list[Rendering]:
    """One rendering for each chat, or a single fault of the template as a whole."""
    contexts = [
        {"messages": chat, "tools": None, "documents": None, "add_generation_prompt": False}
        | variables
        for chat in chats
    ]
    return _render(json.dumps([template, contexts]))


@lru_cache(8)  # `fix` checks the same template for each target, and again in its output
def _render(request: str) -> list[Rendering]:
    command = [sys.executable, "-P", str(_SANDBOX), str(SECONDS), str(MEMORY_BYTES)]
    child = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if child.returncode:
        limits = f"{SECONDS} s and {wording.size(MEMORY_BYTES)}"
        return [Rendering(fault=f"cannot be compiled and rendered within {limits}")]
    return [Rendering(**outcome) for outcome in json.loads(child.stdout)]
