"""The tokenizer and the other small files beside the weights, each read once and on demand."""

import codecs
import re
from functools import cached_property
from typing import Any

import msgspec

from repack import limits
from repack.checkpoint.json_file import (
    LFS_POINTER,
    Json,
    read_file,
    read_json,
    refuse_crowded,
    refuse_lfs_pointer,
)
from repack.checkpoint.store import Store
from repack.errors import CheckpointError

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
VOCABULARY_FILES = (TOKENIZER, "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_OLD_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_POOLING_MODULES = "modules.json"
JSON_FILES = (
    *(TOKENIZER_CONFIG, GENERATION_CONFIG, *PROCESSOR_CONFIGS),
    *(*_OLD_TOKEN_FILES, "chat_template.json"),
    "sentence_bert_config.json",
)
"""The small JSON files that loaders parse."""

_LAST_ID = re.compile(rb":\s*(\d{1,12})\s*\}\s*$")


class _AddedToken(msgspec.Struct, gc=False):
    id: int
    content: str


class _Vocabulary(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw()


class TokenizerSummary(msgspec.Struct):
    """The few fields of tokenizer.json that the rules need. The vocabulary stays unparsed."""

    model: _Vocabulary
    added_tokens: list[_AddedToken]
    truncation: dict[str, Any] | None = None
    padding: dict[str, Any] | None = None

    @property
    def last_id(self) -> int | None:
        """The id of the last ordinary token. The library writes them in order."""
        match = _LAST_ID.search(bytes(memoryview(self.model.vocab)[-64:]))
        return int(match[1]) if match else None

    def find(self, token: str) -> int | None:
        for added in self.added_tokens:
            if added.content == token:
                return added.id
        key = re.escape(msgspec.json.encode(token.encode(errors="replace").decode()))
        match = re.search(key + rb"\s*:\s*(\d{1,12})", memoryview(self.model.vocab))
        return int(match[1]) if match else None


class SideFiles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._parsed: dict[str, Json] = {}
        self._damage: dict[str, str] = {}

    def json(self, name: str) -> Json:
        """A file's contents, or nothing if it is absent or damaged."""
        if name not in self._parsed and name in self._store.files:
            try:
                self._parsed[name] = read_json(self._store, name)
            except CheckpointError as error:
                self._parsed[name], self._damage[name] = {}, str(error)
        return self._parsed.get(name, {})

    @property
    def superseded(self) -> tuple[str, ...]:
        """The files that transformers passes over, as tokenizer_config.json says it all."""
        return _OLD_TOKEN_FILES if "added_tokens_decoder" in self.json(TOKENIZER_CONFIG) else ()

    def documents(self) -> dict[str, object]:
        """The contents of each small JSON file that vLLM reads."""
        names = (name for name in JSON_FILES if name not in self.superseded)
        return {name: self.json(name) for name in names} | {_POOLING_MODULES: self._pooling_modules}

    @cached_property
    def _pooling_modules(self) -> object:
        if _POOLING_MODULES in self._store.files:
            try:
                return msgspec.json.decode(read_file(self._store, _POOLING_MODULES))
            except CheckpointError as error:
                self._damage[_POOLING_MODULES] = str(error)
            except (ValueError, RecursionError) as error:
                self._damage[_POOLING_MODULES] = f"{_POOLING_MODULES}: not valid JSON: {error}"
        return []

    @cached_property
    def damage(self) -> dict[str, str]:
        """For each file that loaders cannot parse, a message that names it and the cause."""
        for name in JSON_FILES:
            self.json(name)
        _ = self.tokenizer, self.chat_template, self._pooling_modules
        for name in VOCABULARY_FILES[1:]:
            if name in self._store.files and TOKENIZER not in self._store.files:
                try:
                    refuse_lfs_pointer(name, self._store.read(name, 0, len(LFS_POINTER)))
                except CheckpointError as error:
                    self._damage[name] = str(error)
        return self._damage

    @cached_property
    def tokenizer_bytes(self) -> bytes:
        content = read_file(self._store, TOKENIZER, limits.INDEX_BYTES)
        refuse_crowded(TOKENIZER, content)
        return content.removeprefix(codecs.BOM_UTF8)

    @cached_property
    def tokenizer(self) -> TokenizerSummary | None:
        if TOKENIZER not in self._store.files:
            return None
        try:
            return msgspec.json.decode(self.tokenizer_bytes, type=TokenizerSummary)
        except CheckpointError as error:
            self._damage[TOKENIZER] = str(error)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._damage[TOKENIZER] = f"{TOKENIZER}: not a valid tokenizer: {error}"
        return None

    @cached_property
    def chat_template(self) -> str | None:
        """From whichever file has it. Of named ones the default, or "" if none is."""
        if CHAT_TEMPLATE in self._store.files:
            try:
                return read_file(self._store, CHAT_TEMPLATE).decode()
            except CheckpointError as error:
                self._damage[CHAT_TEMPLATE] = str(error)
            except UnicodeDecodeError:
                self._damage[CHAT_TEMPLATE] = f"{CHAT_TEMPLATE}: not UTF-8 text"
            return None
        for name in (TOKENIZER_CONFIG, "chat_template.json"):
            template = self.json(name).get("chat_template")
            if isinstance(template, list):
                named = (entry for entry in template if isinstance(entry, dict))
                template = {str(entry.get("name")): entry.get("template") for entry in named}
            if isinstance(template, dict):
                template = template.get("default", "")
            if isinstance(template, str):
                return template
        return None

    @property
    def has_vocabulary(self) -> bool:
        return any(
            name in VOCABULARY_FILES or name.endswith((".model", ".tiktoken", "vocab.txt"))
            for name in self._store.files
        )

    @property
    def special_tokens(self) -> dict[str, str | None]:
        """By names such as `eos_token`."""
        stated = self.json(_OLD_TOKEN_FILES[0]) | self.json(TOKENIZER_CONFIG)
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in stated.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in tokens.items() if isinstance(token, str | None)}

    @property
    def end_token(self) -> str | None:
        return self.special_tokens.get("eos_token")

    def token_id(self, token: str) -> int | None:
        if self.tokenizer:
            return self.tokenizer.find(token)
        added = self.json(TOKENIZER_CONFIG).get("added_tokens_decoder")
        for number, entry in added.items() if isinstance(added, dict) else ():
            if isinstance(entry, dict) and entry.get("content") == token and number.isdecimal():
                return int(number[:12])
        return None
