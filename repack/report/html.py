"""A document as HTML with no scripts and nothing to fetch, for notebooks and for `--html`."""

import html
import re
from importlib import resources

from repack.report.document import (
    Block,
    Bullets,
    Command,
    Document,
    Facts,
    Paragraphs,
    Plot,
    Table,
    finding_place,
    finding_tone,
    printable,
    split_remedy,
)
from repack.report.plot import draw
from repack.validate.finding import Finding

_CODE_SPAN = re.compile(r"`([^`]+)`")


def render_fragment(document: Document) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    parts = [f"<style>{style}</style>", _tag("h2", document.title)]
    if verdict := document.verdict:
        parts.append(_tag("p", verdict.text, f"verdict {verdict.tone}"))
    parts += map(_block, (*document.blocks, document.next_command))
    figures = "".join(
        f"<figure>{_tag('h3', plot.title)}{picture}</figure>"
        for plot, picture in draw([block for block in document.blocks if isinstance(block, Plot)])
    )
    parts += f'<div class="plots">{figures}</div>', _tag("small", f"Report by {document.byline}.")
    return '<div class="repack">{}</div>'.format("\n".join(parts))


def render_page(document: Document) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"{_tag('title', document.title)}</head>"
        '<body style="max-width:64rem;margin:2rem auto;padding:0 1rem">'
        f"{render_fragment(document)}</body></html>\n"
    )


def _block(block: Block | None) -> str:
    match block:
        case Finding():
            return _finding(block)
        case Command(purpose, line):
            return _tag("h3", purpose) + _tag("pre", line)
        case Facts(rows, title):
            entries = "".join(_tag("dt", label) + _prose("dd", text) for label, text in rows)
            return f"{_tag('h3', title)}<dl>{entries}</dl>"
        case Bullets(title, items) if items:
            return f"{_tag('h3', title)}<ul>{''.join(_prose('li', item) for item in items)}</ul>"
        case Paragraphs(title, texts):
            return _tag("h3", title) + "".join(_prose("p", text) for text in texts)
        case Table(title, header, cells, footnotes) if cells:
            lines = ["".join(_cell("th", text) for text in header)]
            lines += ["".join(_cell("td", *cell) for cell in row) for row in cells]
            body = "".join(f"<tr>{line}</tr>" for line in lines)
            key = _prose("small", " ".join(footnotes))
            return f'{_tag("h3", title)}<div class="scroll"><table>{body}</table></div>{key}'
    return ""


def _finding(finding: Finding) -> str:
    words, command = split_remedy(finding)
    return (
        f'<section class="finding {finding_tone(finding)}">'
        f"<p>{_tag('b', finding.severity)} {_tag('code', finding.code)} "
        f"{_tag('small', f'the {finding.blame} is at fault')}</p>"
        f"{_tag('code', finding_place(finding))}{_prose('p', finding.message)}"
        f"{_prose('p', words, 'remedy')}{_tag('pre', command)}</section>"
    )


def _prose(name: str, text: str, classes: str = "") -> str:
    """A message marks commands and keys with backticks."""
    return _CODE_SPAN.sub(r"<code>\1</code>", _tag(name, text, classes))


def _tag(name: str, text: str, classes: str = "") -> str:
    """An element, or nothing if it would be empty."""
    return _cell(name, text, classes) if text else ""


def _cell(name: str, text: str, classes: str = "") -> str:
    attribute = f' class="{classes}"' if classes else ""
    return f"<{name}{attribute}>{html.escape(printable(text))}</{name}>"
