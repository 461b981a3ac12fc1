"""A document as Markdown. Names from a checkpoint cannot become markup, links or mentions."""

import re
from collections.abc import Iterable

from repack.report.document import (
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Paragraphs,
    Table,
    finding_place,
    printable,
    split_remedy,
)
from repack.validate.finding import Finding

_PLAIN_WORD = re.compile(
    r"""["']?[+-]?([A-Za-z][A-Za-z0-9'-]*|\d[\d.,]*[A-Za-z%]*\d*)["']?|±|->|"""
)
_WORD = r"(?:\[\d{1,20}(?:, \d{1,20}){1,8}\]|\S)+?"  # with any shape or index in it
_QUOTED = "|".join(rf"{mark}(?:[^{mark}\\]|\\.){{0,400}}{mark}" for mark in "'\"")
_PIECE = re.compile(
    rf"(?P<opening>\(*)(?:`(?P<code>[^`]+)`|(?P<quoted>{_QUOTED})|(?P<word>{_WORD}))"
    r"(?P<closing>[).,;:]{0,4})(?=\s|$)"
)


def render(document: Document) -> str:
    sections = [f"### {_text(document.title)}"]
    if document.verdict:
        sections.append(f"**{_text(document.verdict.text)}**")
    for block in (*document.blocks, document.next_command):
        sections += _sections(block)
    if document.byline:
        sections.append(f"*Report by {_text(document.byline)}.*")
    return "\n\n".join(filter(None, sections)) + "\n"


def _sections(block: Block | None) -> list[str]:
    match block:
        case Finding():
            words, command = split_remedy(block)
            blame = f"the {block.blame} is at fault"
            head = f"#### {block.severity}: `{block.code}` ({blame})"
            texts = map(_text, (finding_place(block), block.message, words))
            return [head, *texts, _fenced(command) if command else ""]
        case Command(purpose, line):
            return [f"{_text(purpose)}:", _fenced(line)]
        case Facts(rows, title):
            lines = (f"- **{_text(label)}:** {_text(text)}" for label, text in rows)
            return [_heading(title), "\n".join(lines)]
        case Bullets(title, items) if items:
            return [_heading(title), "\n".join(f"- {_text(item)}" for item in items)]
        case Paragraphs(title, paragraphs):
            return [_heading(title), *map(_text, paragraphs)]
        case Table(title, header, cells, footnotes) if cells:
            body = (_row(cell.text for cell in row) for row in cells)
            table = "\n".join([_row(header), "|---" * len(header) + "|", *body])
            return [_heading(title), table, *map(_text, footnotes)]
    return []


def _heading(title: str) -> str:
    return f"#### {_text(title)}" if title else ""


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(_text(cell).replace("|", "\\|") for cell in cells) + " |"


def _text(text: str) -> str:
    """Anything but a plain word or number goes in a code span, where nothing is interpreted."""
    return " ".join(map(_piece, _PIECE.finditer(printable(text))))


def _piece(match: re.Match[str]) -> str:
    """A word, a quotation or a message's own code span, with its punctuation left outside."""
    body = match["code"] or match["quoted"] or match["word"]
    is_plain = match["word"] and _PLAIN_WORD.fullmatch(body)
    return match["opening"] + (body if is_plain else _code(body)) + match["closing"]


def _code(text: str) -> str:
    ticks = _longer_ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(line: str) -> str:
    ticks = _longer_ticks(line, 3)
    return f"{ticks}\n{printable(line)}\n{ticks}"


def _longer_ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
