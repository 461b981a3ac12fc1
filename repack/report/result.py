"""The forms that every result of the API can take."""

import json
from abc import ABC, abstractmethod

from repack.checkpoint.json_file import Json, with_nulls
from repack.report.document import Document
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

    def illustrated(self) -> Document:
        """The document with whatever more a page has room for."""
        return self.document()

    def to_json(self) -> str:
        return json.dumps(with_nulls(self.to_dict()), indent=2)

    def to_markdown(self) -> str:
        from repack.report import markdown

        return markdown.render(self.illustrated())

    def to_html(self) -> str:
        """One self-contained page."""
        from repack.report import html

        return html.render_page(self.illustrated())

    def _repr_html_(self) -> str:
        from repack.report import html

        return html.render_fragment(self.illustrated())

    def __repr__(self) -> str:
        import click

        from repack.report import terminal

        return click.unstyle(terminal.render(self.document()))
