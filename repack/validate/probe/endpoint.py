"""Asks a running OpenAI-compatible server for samples, with prompts from one token to hundreds."""

import http.client
import os
import urllib.error
import urllib.request
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.validate.probe import text
from repack.validate.probe.result import Sample
from repack.validate.probe.text import Prompt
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


class _Models(msgspec.Struct):
    data: list[_Listed]


class _RefusedError(UnsupportedError):
    pass


def sample_endpoint(url: str, label: str, progress: Progress) -> tuple[list[Sample], list[str]]:
    """The samples, and notes on what the server would not do. `label` names the checkpoint."""
    server = _Server(url)
    name, prompts = server.choose_model(label), _prompts()
    samples, refusals = [], {}
    for done, prompt in enumerate(prompts, 1):
        try:
            samples.append(server.complete(name, prompt))
        except _RefusedError as error:
            refusals[prompt.is_chat] = error
        progress("Asking the server", done, len(prompts))
    if not samples:
        raise next(iter(refusals.values()))
    return samples, [f"Some prompts were left out. {error}" for error in refusals.values()]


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

    def choose_model(self, label: str) -> str:
        """The served name that is the checkpoint's, or the only one. Failing that, the label."""
        try:
            names = [model.id for model in self._call("models", None, _Models).data]
        except _RefusedError:
            return label
        stem = os.path.abspath(label).rpartition(os.sep)[2]  # noqa: PTH100 (keeps a link's name)
        alike = [name for name in names if name.rstrip("/").rpartition("/")[2] == stem]
        if label in names or not (alike or len(names) == 1):
            return label
        return (alike or names)[0]

    def complete(self, model: str, prompt: Prompt) -> Sample:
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
        return Sample(prompt.text, output[:OUTPUT_CHARACTERS], _has_ended(choice, output))

    def _call(self, route: str, body: Json | None, reply: type[Reply]) -> Reply:
        data = msgspec.json.encode(body) if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._root}/{route}", data, headers)
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return msgspec.json.decode(response.read(REPLY_BYTES), type=reply)
        except urllib.error.HTTPError as error:
            with error:
                cause = f"HTTP {error.code} {error.read(200).decode(errors='replace')!r}"
            if error.code in (401, 403):
                cause += f". Put the server's key in {KEY_VARIABLE}"
            raise self._failure(route, cause, is_refusal=error.code in REFUSALS) from None
        except msgspec.DecodeError as error:
            raise self._failure(route, f"not an OpenAI-compatible reply: {error}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._failure(route, str(getattr(error, "reason", error))) from None

    def _failure(self, route: str, cause: str, is_refusal: bool = False) -> UnsupportedError:
        kind = _RefusedError if is_refusal else UnsupportedError
        return kind(f"--endpoint {self._root}/{route}: {cause}")


def _has_ended(choice: _Choice, output: str) -> bool:
    """Some servers say "stop" whatever the cause, so only a short output is believed."""
    return choice.finish_reason != "length" and len(output) < text.SAMPLE_TOKENS // 2
