"""Asks a running OpenAI-compatible server for samples, with prompts from one token to hundreds."""

import os
from dataclasses import replace
from pathlib import PurePath
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from repack.checkpoint.json_file import Json
from repack.checkpoint.source import is_hub_id
from repack.errors import UnsupportedError
from repack.validate.check import Outcome
from repack.validate.probe import text
from repack.validate.probe.result import Completion, ProbeResult
from repack.validate.probe.text import Prompt
from repack.validate.rules.probe import judge_probe
from repack.validate.subject import Subject
from repack.workers import Progress

KEY_VARIABLE = "REPACK_ENDPOINT_KEY"
TIMEOUT_SECONDS = 120
REPLY_BYTES = 1 << 20
OUTPUT_CHARACTERS = 2_000
LONG_PROMPT_CHARACTERS = 1_500
REFUSALS = (400, 404, 405, 422, 501)
"""How a server says that it lacks a route, or that the model lacks a chat template."""

Reply = TypeVar("Reply")


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Listed(msgspec.Struct):
    id: str
    root: str | None = None
    """The folder or the repo that vLLM loaded, whatever name it serves it under."""


class _Models(msgspec.Struct):
    data: list[_Listed]


class _RefusedError(UnsupportedError):
    pass


def check_endpoint(subject: Subject, outcome: Outcome, url: str, progress: Progress) -> Outcome:
    """Adds what the server writes, whether or not the checkpoint could be run here."""
    try:
        served = sample_endpoint(url, subject.model.label, progress)
    except UnsupportedError as error:
        gaps = filter(None, (outcome.gaps.get("probe"), str(error)))
        return outcome.extended("probe", [], "; ".join(gaps))
    local = outcome.probe or ProbeResult(notes=["Only the endpoint was probed."])
    result = replace(
        local, endpoint_samples=served.endpoint_samples, notes=local.notes + served.notes
    )
    return replace(outcome.extended("probe", judge_probe(subject, served)), probe=result)


def sample_endpoint(url: str, label: str, progress: Progress) -> ProbeResult:
    """The samples, with notes on what the server would not do. `label` names the checkpoint."""
    server, prompts = _Server(url), _prompts()
    listed = server.models()
    served = max(listed, key=lambda each: _likeness(each, label), default=_Listed(label))
    samples, refusals = [], {}
    for done, prompt in enumerate(prompts, 1):
        try:
            samples.append(server.complete(served.id, prompt))
        except _RefusedError as error:
            refusals[prompt.is_chat] = error
        progress("Asking the server", done, len(prompts))
    if not samples:
        raise next(iter(refusals.values()))
    notes = [f"Some prompts were left out. {error}" for error in refusals.values()]
    if served.root and served.root != label:
        notes.append(f"The server's {served.id!r:.100} was loaded from {served.root!r:.200}.")
    is_other = _likeness(served, label) < (1 if len(listed) > 1 else 0)
    other = (served.root or served.id) if is_other else None
    return ProbeResult(endpoint_samples=samples, notes=notes, other_served_model=other)


def _likeness(served: _Listed, label: str) -> int:
    """Above 0 if it may be the checkpoint, below if it is another, and 0 if nothing tells."""
    if served.root and os.path.exists(served.root) and os.path.exists(label):  # noqa: PTH110
        return 4 if os.path.samefile(served.root, label) else -1  # noqa: PTH121
    stem = PurePath(os.path.abspath(label)).name  # noqa: PTH100 (keeps a link's name)
    if served.root and (served.root == label or _names(served.root, stem)):
        return 3
    if served.root and is_hub_id(label) and is_hub_id(served.root) and "/" in served.root:
        return -1
    if served.id == label or _names(served.id, stem):  # as when a container mounts it as /model
        return 2 if served.id == label else 1
    return -1 if served.root else 0


def _names(path: str, stem: str) -> bool:
    """Whether a folder, a repo or a snapshot in the Hub's cache has this name."""
    return PurePath(path).name == stem or f"--{stem}/snapshots/" in path


def _prompts() -> list[Prompt]:
    """Kernels are chosen by the number of tokens, so a fault may show at only one length."""
    long = text.read_passage(text.LONG_PASSAGE)[:LONG_PROMPT_CHARACTERS].rpartition(" ")[0]
    return [
        text.SHOWN_PROMPT,
        Prompt("The"),
        Prompt("Hello", is_chat=True),
        *text.SAMPLED_PROMPTS,
        Prompt(long),
        Prompt(f"Sum up this text.\n\n{long}", is_chat=True),
    ]


class _Server:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        host = parts.netloc.rpartition("@")[2]  # a password must not reach a report
        self._root = f"{parts.scheme}://{host}{path.removesuffix('/models') or '/v1'}"

    def models(self) -> list[_Listed]:
        try:
            return self._call("models", None, _Models).data
        except _RefusedError:
            return []

    def complete(self, model: str, prompt: Prompt) -> Completion:
        body: Json = {"model": model, "max_tokens": text.SAMPLE_TOKENS, "stream": False}
        body |= {"temperature": text.TEMPERATURE, "seed": 0}
        if prompt.is_chat:
            route = "chat/completions"
            body["messages"] = [{"role": "user", "content": prompt.text}]
        else:
            route, body["prompt"] = "completions", prompt.text
        choices = self._call(route, body, _Completion).choices
        if not choices:
            raise self._failure(route, "the reply has no choices")
        choice, message = choices[0], choices[0].message or _Message()
        thought = message.reasoning or message.reasoning_content or ""
        output = thought + (message.content or choice.text or "")
        return Completion(prompt.text, output[:OUTPUT_CHARACTERS], _has_ended(choice, output))

    def _call(self, route: str, body: Json | None, reply: type[Reply]) -> Reply:
        headers = {"Accept-Encoding": "identity"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        try:
            with httpx.stream(
                "POST" if body else "GET",
                f"{self._root}/{route}",
                json=body,
                headers=headers,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                status, content = response.status_code, next(response.iter_raw(REPLY_BYTES), b"")
        except (httpx.LocalProtocolError, UnicodeError):  # their text quotes the key
            raise self._failure(route, f"the URL or {KEY_VARIABLE} cannot be sent") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._failure(route, str(error)) from None
        if status != 200:
            cause = f"HTTP {status} {content[:200].decode(errors='replace')!r}"
            if status in (401, 403):
                cause += f". Put the server's key in {KEY_VARIABLE}"
            raise self._failure(route, cause, is_refusal=status in REFUSALS)
        try:
            return msgspec.json.decode(content, type=reply)
        except (ValueError, RecursionError) as error:
            raise self._failure(route, f"not an OpenAI-compatible reply: {error}") from None

    def _failure(self, route: str, cause: str, is_refusal: bool = False) -> UnsupportedError:
        kind = _RefusedError if is_refusal else UnsupportedError
        return kind(f"--endpoint {self._root}/{route}: {cause}")


def _has_ended(choice: _Choice, output: str) -> bool:
    """Some servers say "stop" whatever the cause, so only a short output is believed."""
    return choice.finish_reason != "length" and len(output) < text.SAMPLE_TOKENS // 2
