"""The forms that every result of the API can take."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from repack.checkpoint.json_file import Json, with_nulls
from repack.report.document import Block, Document
from repack.version import __version__

SCHEMA = 1
STAMP = {"schema": SCHEMA, "repack": __version__}
"""What every result's JSON starts with."""


class Result(ABC):
    @abstractmethod
    def to_dict(self) -> Json:
        """What `--json` prints."""

    @abstractmethod
    def document(self) -> Document: ...

    def page_blocks(self) -> Iterable[Block]:
        """What Markdown and HTML have room for, and a terminal has not."""
        return ()

    def _page(self) -> Document:
        document = self.document()
        return replace(document, blocks=[*document.blocks, *self.page_blocks()])

    def to_json(self) -> str:
        return json.dumps(with_nulls(self.to_dict()), indent=2)

    def to_markdown(self) -> str:
        from repack.report import markdown

        return markdown.render(self._page())

    def to_html(self) -> str:
        """One self-contained page."""
        from repack.report import html

        return html.render_page(self._page())

    def _repr_html_(self) -> str:
        from repack.report import html

        return html.render_fragment(self._page())

    def __repr__(self) -> str:
        import click

        from repack.report import terminal

        return click.unstyle(terminal.render(self.document()))
