"""What the commands print: results on stdout, and progress and messages on stderr."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from repack.errors import UsageError
from repack.report import terminal
from repack.report.document import Block, Document
from repack.report.result import Result
from repack.workers import Progress

if TYPE_CHECKING:
    import rich.progress

WIDEST = 100
QUIET_SECONDS = 0.5  # work that is over sooner gets no progress bar


@dataclass
class Console:
    as_json: bool = False
    as_markdown: bool = False
    html: Path | None = None
    _shown: list[Block] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.html and not self.html.parent.is_dir():  # before the work, not after it
            raise UsageError(f"--html {self.html}: there is no folder {self.html.parent}")

    def preview(self, document: Document) -> None:
        """Show what is known so far. `show` will not repeat it."""
        early = replace(self._unseen(document), verdict=None, next_command=None)
        is_piped_form = self.as_json or self.as_markdown
        _echo(terminal.render(early, _width()) + "\n", err=is_piped_form)
        self._shown += early.blocks

    def before_probe(self, so_far: Result, estimate: str) -> None:
        self.preview(so_far.document())
        say(estimate)

    def show(self, result: Result) -> None:
        if self.as_json:
            _echo(result.to_json())
        elif self.as_markdown:
            _echo(result.to_markdown().removesuffix("\n"))
        else:
            _echo(terminal.render(self._unseen(result.document()), _width()))
        if self.html:
            try:
                self.html.write_text(result.to_html(), "utf-8")
            except OSError as error:
                raise UsageError(f"--html {self.html}: {error.strerror}") from None

    def _unseen(self, document: Document) -> Document:
        blocks = [block for block in document.blocks if block not in self._shown]
        return replace(document, title="" if self._shown else document.title, blocks=blocks)


def say(message: str) -> None:
    """A message on stderr. Lines that start with a space are commands, and are not wrapped."""
    for line in message.split("\n"):
        is_command = line.startswith(" ")
        _echo("\n".join(terminal.wrap(line, sys.maxsize if is_command else _width())), err=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on stderr for each piece of long work, if stderr is a terminal."""
    bar: rich.progress.Progress | None = None
    started = time.monotonic()

    def update(label: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None and done < total and time.monotonic() - started > QUIET_SECONDS:
            bar = _start_bar()
        if bar is not None:
            bar.update(bar.task_ids[0], description=label, completed=done, total=total)
            if done >= total:
                bar.stop()
                bar = None

    try:
        yield update if sys.stderr.isatty() else lambda label, done, total: None
    finally:
        if bar is not None:
            bar.stop()


def _start_bar() -> "rich.progress.Progress":
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar


def _echo(text: str, *, err: bool = False) -> None:
    """A reader that has seen enough, as `head` has, does not change the exit status."""
    try:
        click.echo(text, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        with Path(os.devnull).open("wb") as nowhere:  # or the flush at exit would fail too
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())
        if not (err or isinstance(error, BrokenPipeError)):
            raise UsageError(f"stdout: {error.strerror}") from None


def _width() -> int:
    return min(shutil.get_terminal_size().columns, WIDEST)
