"""The model card: whether the Hub will take it, which images it shows, and whether it is stale."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import yaml
from huggingface_hub import RepoCard, constants, get_session, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from repack.checkpoint.card import WRITE_A_CARD, card_digest, card_text
from repack.checkpoint.json_file import read_file
from repack.checkpoint.manifest import CARD, RECEIPT
from repack.checkpoint.remote_calls import call_hub
from repack.checkpoint.store import Store
from repack.errors import CheckpointError, UsageError
from repack.report import markdown
from repack.report.check import Report

_STATED_MODEL = re.compile(r"^- \*\*model:\*\* (.*\S)", re.MULTILINE)
_QUANTIZED = re.compile(r"quant|gptq|awq|fp[48]|int[2348]|w\d+a\d|\d.?bit|spars", re.IGNORECASE)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".bmp")
_BEFORE_A_PATH = r"""(?:(?:^|[\s"'(<=,])(?:\.?/)?|/(?:resolve|raw|blob)/main/)"""


def read_card(store: Store) -> str:
    """Raises UsageError for what the Hub would refuse only after the weights were sent."""
    try:
        card = read_file(store, CARD).decode()
        if re.match(r"\s*---\s*\n.*\n---", card, re.DOTALL):
            RepoCard(card)
    except CheckpointError as error:
        raise UsageError(f"{store.label}: {error}") from None
    except UnicodeDecodeError as error:
        raise _refusal(store.label, f"not UTF-8 at byte {error.start:,}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise _refusal(store.label, f"its metadata is not valid: {cause:.300}") from None
    return card


def shown_images(card: str, names: Iterable[str]) -> list[str]:
    """Those of these files that the card shows, by Markdown, by HTML or as its thumbnail."""
    text = unquote(card)
    images = (name for name in names if name.lower().endswith(_IMAGE_SUFFIXES) and name in text)
    return [n for n in images if re.search(rf"{_BEFORE_A_PATH}{re.escape(n)}(?![\w.])", text)]


def require_hub_accepts(card: str, label: str, repo_id: str) -> None:
    """Only the Hub knows its licences and tags. `RepoCard.validate` ignores HF_ENDPOINT."""

    def objections() -> str | None:
        response = get_session().post(
            f"{constants.ENDPOINT}/api/validate-yaml",
            json={"content": card, "repoType": "model"},
            headers=build_hf_headers(),
        )
        if response.status_code == 400:
            return response.text
        hf_raise_for_status(response)
        return None

    if (answer := call_hub(repo_id, objections)) is not None:
        raise _refusal(label, f"the Hub refuses its metadata: {answer:.500}")


def card_advice(report: Report, *, is_sent: bool) -> str | None:
    """Whether the repo will have no card, or one that is about another model."""
    if (card := card_text(report.subject.model.checkpoint.store)) is None:
        return f"The repo will have no model card ({CARD}). {WRITE_A_CARD}"
    cause = _why_stale(card, report, is_sent)
    return cause and f"The model card may be stale, as {cause}. {WRITE_A_CARD}"


def _why_stale(card: str, report: Report, is_sent: bool) -> str | None:
    model = report.subject.model
    if stated := _STATED_MODEL.findall(card):
        is_current = _STATED_MODEL.findall(markdown.render(report.document()))[0] in stated
        if not is_current:
            return "the report in it is of another scheme"
    if model.side_files.json(RECEIPT).get("card_sha256") == card_digest(card):
        return "it has not been edited since `repack fix` changed the model"
    if stated:
        return None
    if not is_sent:
        return "the repo keeps its own, and the folder has none"
    if model.method.raw and not _QUANTIZED.search(card):
        return "it does not say that the model is quantized"
    return None


def _refusal(label: str, cause: str) -> UsageError:
    return UsageError(f"{label}: {CARD}: {cause}. Nothing was uploaded.")
