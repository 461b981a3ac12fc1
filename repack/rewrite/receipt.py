"""repack.json: what was done to a checkpoint and what was proved. It holds no path and no date."""

from repack.checkpoint.card import card_digest, card_text
from repack.checkpoint.folder import is_own_file
from repack.checkpoint.json_file import Json
from repack.checkpoint.manifest import CARD
from repack.checkpoint.receipts import read_receipts
from repack.rewrite.planner.plan import Plan
from repack.rewrite.proof.comparison import ONLY_IN_FIRST, Comparison
from repack.version import __version__

RECEIPT_SCHEMA = 1


def make_receipt(plan: Plan, proof: Comparison) -> Json:
    store = plan.source.model.checkpoint.store
    earlier = read_receipts(store)  # so that a lossy step is never forgotten
    if earlier and not plan.steps:
        return earlier[-1] | {"earlier": earlier[:-1]}
    card = card_text(store) if store.folder and is_own_file(store.folder, CARD) else None
    return {
        "schema": RECEIPT_SCHEMA,
        "repack": __version__,
        "targets": [target.to_dict() for target in plan.request.targets],
        "steps": [step._asdict() for step in plan.steps],
        "proof": proof_summary(proof),
        "card_sha256": card_digest(card) if card and plan.steps else None,
        "earlier": earlier,
    }


def proof_summary(proof: Comparison) -> Json:
    errors = {name: found.relative_error for name, found in proof.differences.items()}
    return {
        "compared": proof.compared,
        "identical": proof.compared - len(errors),
        "relative_errors": {name: error for name, error in errors.items() if error is not None},
        "dropped": [name for name, found in proof.differences.items() if found == ONLY_IN_FIRST],
    }
