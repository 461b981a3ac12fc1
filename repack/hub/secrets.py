"""Finds tokens and private keys in files that are about to be published."""

import codecs
import re
from collections.abc import Iterable, Iterator

from huggingface_hub import get_token

from repack import limits
from repack.checkpoint.header import LENGTH_BYTES
from repack.checkpoint.manifest import is_weight_file
from repack.checkpoint.store import Store
from repack.errors import UsageError

BLOCK_BYTES = 16 << 20
OVERLAP_BYTES = 512
_SHORTEST_TOKEN = 16

# Each starts with a literal, which `re` finds at the speed of memory.
_SECRETS = {
    rb"hf_(?:oauth_|jwt_)?(?P<random>[A-Za-z0-9]{30,})": "a Hugging Face token",
    rb"api_org_(?P<random>[A-Za-z0-9]{30,})": "a Hugging Face token",
    rb"gh[pousr]_(?P<random>[A-Za-z0-9]{36,})": "a GitHub token",
    rb"github_pat_(?P<random>\w{60,})": "a GitHub token",
    rb"glpat-(?P<random>[\w-]{20,})": "a GitLab token",
    rb"AKIA(?P<random>[A-Z0-9]{16})(?![A-Za-z0-9+/=])": "an AWS access key",
    rb"AIza(?P<random>[\w-]{35})(?![\w+/=-])": "a Google API key",
    rb"sk-(?P<random>[A-Za-z0-9]{32,}|(?:proj|ant|svcacct|or)-[\w-]{32,})": "an API key",
    rb"xox[abprs]-(?P<random>\d[\w-]{20,})": "a Slack token",
    rb"WANDB_API_KEY\W{1,5}(?P<random>\w{40,})": "a Weights & Biases key",
    rb"-----BEGIN (?P<random>[A-Z0-9 ]{0,20}PRIVATE KEY)": "a private key",
    rb"PuTTY-(?P<random>User-Key-File)-\d": "a private key",
}


def refuse_secrets(store: Store, names: Iterable[str]) -> None:
    """The message names each file and the kind of secret, and never the secret."""
    found = [f"{name} holds {kind}" for name in names if (kind := _find_secret(store, name))]
    if found:
        raise UsageError(
            f"{store.label}: {'; '.join(found)}. Take it out first. Nothing was uploaded."
        )


def _find_secret(store: Store, name: str) -> str | None:
    token = (get_token() or "").encode(errors="replace")
    for block in _blocks(store, name):
        if len(token) >= _SHORTEST_TOKEN and token in block:
            return "your Hugging Face token"
        for pattern, kind in _SECRETS.items():
            if any(map(_is_real, re.finditer(pattern, block))):
                return kind
    return None


def _is_real(match: re.Match[bytes]) -> bool:
    """Not the end of a longer word, and not a placeholder such as a card's `hf_xxxx`."""
    before = match.string[max(match.start() - 2, 0) : match.start()]
    starts_word = not before[-1:].isalnum() or before.startswith(b"\\")  # as after JSON's \n
    return starts_word and bool(match["random"].strip(b"xX"))


def _blocks(store: Store, name: str) -> Iterator[bytes]:
    """All of a file, or of a weight file the start, where every format keeps its metadata."""
    size, start = store.tree[name], store.read(name, 0, LENGTH_BYTES)
    header_bytes = int.from_bytes(start, "little")
    if name.endswith(".safetensors") and header_bytes <= min(size, limits.HEADER_BYTES):
        size = LENGTH_BYTES + header_bytes
    elif is_weight_file(name):
        size = min(size, BLOCK_BYTES)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for at in range(0, size, BLOCK_BYTES):
        block = store.read(name, at, min(BLOCK_BYTES + OVERLAP_BYTES, size - at))
        yield block.replace(b"\0", b"") if is_wide else block
