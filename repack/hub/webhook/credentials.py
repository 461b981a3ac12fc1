"""Finds the Hub token and the webhook's secret, and keeps the token out of logs and comments."""

import logging
import os

from huggingface_hub import get_token
from huggingface_hub.utils import logging as hub_logging

from repack.errors import UsageError
from repack.hub.webhook.settings import SECRET_VARIABLE
from repack.report.document import printable


def require_secret() -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"Set {SECRET_VARIABLE} to the webhook's secret, in ASCII. "
            "`openssl rand -hex 32` makes a good one."
        )
    return secret.encode()


def require_token() -> None:
    if not get_token():
        raise UsageError("Posting reports needs a Hub token. Set HF_TOKEN, or run `hf auth login`.")


def hide_token(text: str) -> str:
    """The secret needs no hiding: it is only ever compared, and the check never sees it."""
    token = get_token()
    return text.replace(token, "[token]") if token else text


def start_logging() -> None:
    """Send every library's log to stderr through one filter."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("repack").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").handlers.clear()
    hub_logging.enable_propagation()


class _Redacting(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return hide_token(super().format(record))
