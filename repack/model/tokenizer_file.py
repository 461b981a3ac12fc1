"""tokenizer.json, as the tokenizers library judges it."""

import re

import msgspec

_LARGE_BYTES = 1 << 20
_EMPTY_MODEL = msgspec.Raw(b'{"type": "BPE", "vocab": {}, "merges": []}')
_MARKER = "<|any text|>"
_POSITION = re.compile(r" at line \d+ column \d+")


def is_large(content: bytes) -> bool:
    return len(content) > _LARGE_BYTES


def library_refusal(content: bytes, *, whole: bool) -> str | None:
    """A real vocabulary takes the library up to a second, so it is left out unless `whole`."""
    from tokenizers import Tokenizer

    try:
        if is_stripped := is_large(content) and not whole:
            parts = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
            content = msgspec.json.encode(parts | {"model": _EMPTY_MODEL})
        tokenizer = Tokenizer.from_str(content.decode())
        if not (is_stripped or tokenizer.get_vocab_size(with_added_tokens=False)):
            return "its vocabulary is empty"
        tokenizer.no_padding()  # to a length that the file chooses
        tokenizer.add_special_tokens([_MARKER])
        is_kept = _MARKER in tokenizer.encode(_MARKER).tokens
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # Rust's, which cannot be imported
        if not (is_panic or isinstance(error, Exception)):
            raise
        return _POSITION.sub("", str(error))[:200]
    return None if is_kept else "its post_processor or truncation drops the text"
