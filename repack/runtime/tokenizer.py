"""A checkpoint's own tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any

import transformers

from repack.errors import CheckpointError, UnsupportedError
from repack.model.chat_template import render_chats
from repack.model.model import Model
from repack.runtime.library import calling_library

ANSWER = "Here is the answer."


class Tokenizer:
    def __init__(self, model: Model, config: Any) -> None:
        if not model.side_files.has_vocabulary:  # transformers would make up an empty one
            raise UnsupportedError(f"{model.label} has no tokenizer, such as a tokenizer.json")
        self._failure = f"transformers cannot use the tokenizer of {model.label}"
        with calling_library(self._failure, CheckpointError):
            self.library: Any = transformers.AutoTokenizer.from_pretrained(
                model.checkpoint.store.folder,
                config=config,
                trust_remote_code=False,
                local_files_only=True,
            )
            marked, plain = self.library.encode("a"), self.encode("a")
            self.prefix: list[int] = marked[: marked.index(plain[0])] if plain else []
            """What starts every input, such as a BOS token."""

    def encode(self, text: str) -> list[int]:
        with calling_library(self._failure, CheckpointError):
            ids: list[int] = self.library.encode(text, add_special_tokens=False)
        return ids

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        with calling_library(self._failure, CheckpointError):
            text: str = self.library.decode(
                list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
        return text

    def byte_length(self, ids: Sequence[int]) -> int:
        """The UTF-8 bytes that the tokens stand for. An unknown token stands for none."""
        return len(self.decode(ids, special=False).encode())

    def chat_prompt(self, question: str) -> list[int] | None:
        """All that the chat template puts before the answer, or None if there is no template."""
        if not self.library.chat_template:
            return None
        failure = "the chat template cannot render a question and its answer"
        with calling_library(failure, CheckpointError):
            template = self.library.get_chat_template()
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWER}]
        [rendering] = render_chats(template, [turns], self.library.special_tokens_map)
        if ANSWER not in rendering.text:
            raise CheckpointError(f"{failure}: it {rendering.fault or 'leaves out the answer'}")
        return self.encode(rendering.text.rpartition(ANSWER)[0])
