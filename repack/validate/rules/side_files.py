"""Values in the files beside the weights that their readers refuse."""

from collections.abc import Iterator
from functools import partial

from repack.engines.problem import REFUSED, Problem
from repack.engines.readers.shapes import SHAPES, Place, misfits
from repack.engines.readers.tables import registry_of
from repack.model.needs import EditJson
from repack.model.side_files import TOKENIZER
from repack.model.tokenizer_file import is_large, library_refusal
from repack.validate.scan.results import ScanResults, value_rule
from repack.validate.shapes import misfit_problems
from repack.validate.subject import Subject, header_rule

REMEDY = "Correct the value, or copy the file from the base model."


@header_rule(
    remedy=REMEDY,
    symptoms=(
        r"did not match any variant of untagged enum",
        r"Special token \w+ has to be either str or AddedToken",
    ),
)
def invalid_side_file(subject: Subject) -> Iterator[Problem]:
    """A tokenizer file or the generation config has a value that vLLM refuses.

    The server does not start or, for a sampling default, turns down each request that leaves it
    out. The tokenizers library itself opens tokenizer.json: without its vocabulary if that is over
    1 MiB, which waits for `invalid-vocabulary`.
    """
    side = subject.model.side_files
    is_recorded = registry_of(subject.target.release).transformers >= 5
    for name, document in side.documents().items():
        found = misfits(document, SHAPES[name]) if name in SHAPES else ()
        yield from misfit_problems(name, found, partial(_edit, name), is_recorded=is_recorded)
    if side.tokenizer and (refusal := library_refusal(side.tokenizer_bytes, whole=False)):
        yield _refused(refusal)


@value_rule(remedy=REMEDY, symptoms=(r"Token `.*` out of vocabulary",))
def invalid_vocabulary(scanned: ScanResults) -> Iterator[Problem]:
    """The tokenizers library refuses the vocabulary or the merges of a large tokenizer.json."""
    side = scanned.model.side_files
    if not (side.tokenizer and is_large(content := side.tokenizer_bytes)):
        return
    if (refusal := library_refusal(content, whole=True)) and not library_refusal(
        content, whole=False
    ):
        yield _refused(refusal)


def _edit(name: str, place: Place, value: object) -> tuple[EditJson, ...]:
    return (EditJson(name, place, value),)


def _refused(refusal: str) -> Problem:
    return Problem(REFUSED, f"The tokenizers library cannot use {TOKENIZER}: {refusal}.")
