"""A document as text for a terminal or a pipe."""

import textwrap
from collections.abc import Iterable, Iterator

import click

from repack.report.document import (
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Paragraphs,
    Table,
    Tone,
    finding_place,
    finding_tone,
    printable,
    split_remedy,
)
from repack.validate.finding import Finding

_COLORS: dict[Tone, str | None] = {"good": "green", "warn": "yellow", "bad": "red", "plain": None}


def render(document: Document, width: int = 80) -> str:
    """Styled text. The verdict comes last, where the eye lands."""
    title = [click.style(line, bold=True) for line in wrap(document.title, width)]
    sections = [title and [*title, click.style(f"by {document.byline}", dim=True)]]
    sections += [list(_lines(block, width)) for block in document.blocks]
    if verdict := document.verdict:
        sections.append([_style(line, verdict.tone) for line in wrap(verdict.text, width)])
    sections.append(list(_lines(document.next_command, width)))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def wrap(text: str, width: int, first: str = "", rest: str | None = None) -> list[str]:
    """Lines that break only between words, so that names and paths can be copied."""
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _style(text: str, tone: Tone) -> str:
    return text if tone == "plain" else click.style(text, fg=_COLORS[tone], bold=True)


def _lines(block: Block | None, width: int) -> Iterable[str]:
    match block:
        case Finding():
            return _finding(block, width)
        case Command(purpose, line):
            return [*wrap(f"{purpose}:", width), f"  {printable(line)}"]
        case Facts(rows, title):
            indent = max((len(label) for label, _ in rows), default=0)
            entries = ((f"  {printable(label):<{indent}}  ", text) for label, text in rows)
            return _section(title, entries, width)
        case Bullets(title, items) if items:
            return _section(title, (("  - ", item) for item in items), width)
        case Paragraphs(title, texts):
            body = "\n\n".join("\n".join(wrap(text, width, "  ")) for text in texts)
            return [*wrap(title, width), body]
        case Table() if block.rows:
            return _table(block, width)
    return []


def _section(title: str, entries: Iterable[tuple[str, str]], width: int) -> Iterator[str]:
    yield from wrap(title, width)
    for lead, text in entries:
        yield from wrap(text, width, lead)


def _finding(finding: Finding, width: int) -> Iterator[str]:
    first, *rest = wrap(
        f"{finding.severity}  {finding.code}  {finding_place(finding)}", width, rest="    "
    )
    yield _style(finding.severity, finding_tone(finding)) + first.removeprefix(finding.severity)
    yield from rest
    words, command = split_remedy(finding)
    yield from wrap(finding.message, width, "  ")
    yield from wrap(words, width, "  > ")
    if command:
        yield f"    {printable(command)}"


def _table(table: Table, width: int) -> Iterator[str]:
    yield from wrap(table.title, width)
    texts = [table.header, *([printable(cell.text) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    widths[-1] = 0
    yield click.style("  " + "  ".join(map(str.ljust, table.header, widths)), dim=True)
    for row, text in zip(table.rows, texts[1:], strict=True):
        cells = map(_style, map(str.ljust, text, widths), (cell.tone for cell in row))
        yield ("  " + "  ".join(cells)).rstrip()
    for footnote in table.footnotes:
        yield from wrap(footnote, width, "  ")
