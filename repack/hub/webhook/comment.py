"""The text of a report: one section for each branch, which a later push to it replaces."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from repack.hub.webhook.isolation import CheckSummary
from repack.hub.webhook.payload import Push
from repack.report import markdown
from repack.report.document import Document

MARKER = "<!-- repack report -->"
COMMENT_CHARACTERS = 60_000
SECTION_CHARACTERS = 20_000

_SECTION = re.compile(r"^<!-- repack section ([0-9a-f]+) (\w+) -->$", re.MULTILINE)
_CUT = "The rest is left out. Run `repack check` to see it all."


@dataclass(frozen=True)
class CommentSection:
    key: str
    verdict: str
    text: str


def section_key(push: Push) -> str:
    """A branch's name is not safe inside an HTML comment."""
    return hashlib.sha256(push.ref.encode()).hexdigest()[:16]


def write_section(push: Push, checked: CheckSummary) -> CommentSection:
    place = "this pull request" if push.pull_request else f"branch {push.revision}"
    heading = markdown.render(
        Document(f"Commit {push.commit!s:.7} of {place}", None, [], byline="")
    )
    text = _shorten(f"{heading}\n{checked.markdown.strip()}", SECTION_CHARACTERS)
    return CommentSection(section_key(push), checked.verdict, text)


def parse_comment(comment: str) -> list[CommentSection]:
    parts = _SECTION.split(comment)[1:]
    return list(map(CommentSection, parts[::3], parts[1::3], map(str.strip, parts[2::3])))


def write_comment(sections: Sequence[CommentSection]) -> str:
    """Failures come first. If space runs out, the last sections shrink and then go."""
    comment = MARKER
    for section in sorted(sections, key=lambda section: section.verdict != "fail"):
        opening = f"\n\n<!-- repack section {section.key} {section.verdict} -->\n\n"
        room = COMMENT_CHARACTERS - len(comment) - len(opening)
        if room > 2 * len(_CUT):
            comment += opening + _shorten(section.text, room)
    return comment if sections else f"{MARKER}\n\nThe branches in this report have been deleted."


def _shorten(text: str, limit: int) -> str:
    """Cuts between paragraphs, as a cut inside a code span would let the name in it loose."""
    if len(text) <= limit:
        return text
    kept = text[: limit - len(_CUT) - 2].rpartition("\n\n")[0]
    return f"{kept}\n\n{_CUT}"
