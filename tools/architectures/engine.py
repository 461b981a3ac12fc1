"""Asks `observer.py` questions, and keeps the answers so that a rerun asks only new ones."""

import hashlib
import json
import subprocess
from pathlib import Path

MAIN_CAPABILITY = 90


class Engine:
    def __init__(self, python, cache):
        self._python, self._children = python, {}
        versions = (
            "from importlib.metadata import version as v; print(v('vllm'), v('transformers'))"
        )
        numbers = subprocess.check_output([python, "-c", versions], text=True).split()
        self._cache = Path(cache, "-".join(numbers))
        self._cache.mkdir(parents=True, exist_ok=True)

    def ask(self, config, tp=1, tensors=None, capability=MAIN_CAPABILITY):
        request = json.dumps({"config": config, "tp": tp, "tensors": tensors}, sort_keys=True)
        digest = hashlib.sha256(f"{capability} {request}".encode()).hexdigest()
        if not (file := self._cache / digest).exists():
            file.write_text(self._exchange(capability, request))
        return json.loads(file.read_text())

    def _exchange(self, capability, request):
        if capability not in self._children:
            command = [self._python, "-m", "tools.architectures.observer", str(capability)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._children[capability] = subprocess.Popen(
                command, stderr=subprocess.DEVNULL, text=True, **pipes
            )
        child = self._children[capability]
        print(request, file=child.stdin, flush=True)
        if answer := child.stdout.readline():
            return answer
        del self._children[capability]
        return json.dumps({"error": "The process ended.", "is_ours": True})
