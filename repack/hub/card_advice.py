"""Says when an upload leaves a repo with no model card, or with one about another model."""

import re

from repack.checkpoint.card import WRITE_A_CARD, card_digest, card_text
from repack.checkpoint.manifest import CARD, RECEIPT
from repack.hub.upload_plan import UploadPlan
from repack.report import markdown
from repack.report.check import Report

_STATED_MODEL = re.compile(r"^- \*\*model:\*\* (.*\S)", re.MULTILINE)
_QUANTIZED = re.compile(r"quant|gptq|awq|fp[48]|int[2348]|w\d+a\d|\d.?bit|spars", re.IGNORECASE)


def card_advice(report: Report, plan: UploadPlan) -> str | None:
    """What is amiss with the card that the repo will have."""
    if (card := card_text(report.subject.model.checkpoint.store)) is None:
        return f"The repo will have no model card ({CARD}). {WRITE_A_CARD}"
    cause = _why_stale(card, report, plan)
    return cause and f"The model card may be stale, as {cause}. {WRITE_A_CARD}"


def _why_stale(card: str, report: Report, plan: UploadPlan) -> str | None:
    model = report.subject.model
    if stated := _STATED_MODEL.findall(card):
        is_current = _STATED_MODEL.findall(markdown.render(report.document()))[0] in stated
        if not is_current:
            return "the report in it is of another scheme"
    if model.side_files.json(RECEIPT).get("card_sha256") == card_digest(card):
        return "it has not been edited since `repack fix` changed the model"
    if stated:
        return None
    if CARD not in plan.add:
        return "the repo keeps its own, and the folder has none"
    if model.method.raw and not _QUANTIZED.search(card):
        return "it does not say that the model is quantized"
    return None
