"""What the user may ask of the probe."""

import math
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from repack.errors import UsageError
from repack.runtime.device_names import DEVICES

FEWEST_TOKENS = 16


@dataclass(frozen=True)
class ProbeOptions:
    text: str | os.PathLike[str] | None = None
    """A file to score in place of the probe's own text."""

    tokens: int | None = None
    """The most tokens to score. By default it follows from the model's size and the device."""

    device: str = "auto"
    endpoint: str | None = None
    """The URL of an OpenAI-compatible server that runs the same model."""

    max_kl: float | None = None
    max_perplexity_ratio: float | None = None
    """How far the model may be from its base."""

    def __post_init__(self) -> None:
        for option, limit in (
            ("--max-kl", self.max_kl),
            ("--max-perplexity-ratio", self.max_perplexity_ratio),
        ):
            if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                raise UsageError(f"{option} must be a positive number, not {limit!r:.40}")
        if self.device not in DEVICES:
            raise UsageError(f"--device must be auto, cpu or cuda, not {self.device!r}")
        if self.tokens is not None and not (
            type(self.tokens) is int and self.tokens >= FEWEST_TOKENS
        ):
            raise UsageError(
                f"--tokens must be a whole number, {FEWEST_TOKENS} or more, not {self.tokens!r}"
            )
        if self.text is not None and not os.path.exists(self.text):  # noqa: PTH110 (long names)
            raise UsageError(f"--text {os.fspath(self.text)[:200]}: no such file")
        if self.endpoint is not None and not _is_http_url(self.endpoint):
            raise UsageError(
                f"--endpoint must be a URL such as http://localhost:8000/v1, not {self.endpoint!r}"
            )


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
