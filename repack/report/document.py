"""What a result says, apart from how it is shown. All of its strings are plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from repack import wording
from repack.validate.finding import Finding
from repack.version import __version__

Tone = Literal["good", "warn", "bad", "plain"]

VERDICT_TONES: dict[str, Tone] = {
    "pass": "good",
    "fixable": "warn",
    "incomplete": "warn",
    "fail": "bad",
}


class Toned(NamedTuple):
    text: str
    tone: Tone = "plain"


class Facts(Struct, frozen=True):
    rows: Sequence[tuple[str, str]]
    title: str = ""


class Table(Struct, frozen=True):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Toned]]
    footnotes: Sequence[str] = ()


class Paragraphs(Struct, frozen=True):
    title: str
    texts: Sequence[str]


class Bullets(Struct, frozen=True):
    title: str
    items: Sequence[str]


class Plot(Struct, frozen=True):
    """Lines of a value by layer. Only HTML shows it."""

    title: str
    series: Mapping[str, Mapping[int, float]]
    logarithmic: bool = False
    is_share: bool = False


class Command(NamedTuple):
    purpose: str
    line: str


Block = Facts | Table | Paragraphs | Bullets | Plot | Finding | Command


@dataclass(frozen=True)
class Document:
    title: str
    verdict: Toned | None
    blocks: Sequence[Block]
    next_command: Command | None = None
    byline: str = f"repack {__version__}"


def finding_tone(finding: Finding) -> Tone:
    return "bad" if finding.severity == "error" else "warn"


def finding_place(finding: Finding) -> str:
    """The modules of a finding in a few words."""
    place = wording.places(finding.modules)
    if len(finding.modules) > 1:
        place += f" ({wording.count(len(finding.modules), 'module')})"
    return place


def split_remedy(finding: Finding) -> tuple[str, str]:
    """The remedy's words, and the command that two spaces set apart from them, if any."""
    words, gap, arguments = finding.remedy.partition("  repack ")
    return words, (gap + arguments).strip()


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
