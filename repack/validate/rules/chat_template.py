"""The chat template, compiled and rendered."""

from collections.abc import Iterator

from repack.checkpoint.json_file import Json
from repack.engines.problem import NOT_KNOWN, REFUSED, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.model.chat_template import render_chats
from repack.model.side_files import TOKENIZER_CONFIG, SideFiles
from repack.validate.subject import Subject, header_rule

_QUESTION = "What is the capital of Peru?"
_CHATS: list[list[Json]] = [
    [{"role": "user", "content": _QUESTION}],
    [{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": _QUESTION}],
]
"""One must work. vLLM passes a message's content in whichever form the template reads."""

_CLASSES_WITHOUT_TOKENS = ("TokenizersBackend", "PreTrainedTokenizerFast")


@header_rule(
    remedy="Copy the template from the base model.",
    symptoms=(r"jinja2\.exceptions\.\w+|Template(Syntax|Assertion)Error", r"end of template"),
)
def chat_template_broken(subject: Subject) -> Iterator[Problem]:
    """The chat template does not compile, stops with an error, or leaves out the user's message.

    Jinja's sandbox renders one question with it, in a process with 2 s and 256 MiB. Completions
    still work. If the template itself declines the chat, the verdict is `incomplete`. For a model
    that generates no text it is a warning.
    """
    model = subject.model
    if (template := model.side_files.chat_template) is None:
        return
    variables = _special_tokens(model.side_files) | {"add_generation_prompt": True}
    plain, *_ = renderings = render_chats(template, _CHATS, variables)
    if any(_QUESTION in rendering.text for rendering in renderings):
        return
    if plain.fault:
        consequence = NOT_KNOWN if plain.is_meant else REFUSED
        message = f"The chat template {plain.fault.rstrip('.')}."
    else:
        consequence, message = WRONG_NUMBERS, "The chat template leaves out the user's message."
    chats = model.architecture is None or model.architecture.generates
    yield Problem(consequence if chats else SUSPICIOUS, message)


def _special_tokens(side: SideFiles) -> Json:
    """Most classes of tokenizer have tokens of their own, for those that no file states."""
    has_none = side.json(TOKENIZER_CONFIG).get("tokenizer_class") in _CLASSES_WITHOUT_TOKENS
    usual = {} if has_none else {f"{role}_token": "<>" for role in ("bos", "eos", "unk", "pad")}
    return {name: token for name, token in (usual | side.special_tokens).items() if token}
