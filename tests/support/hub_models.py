"""The repos that the stand-in Hub keeps, and files to push to them."""

import hashlib
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tests.support.loopback import Answer
from tests.support.paths import CHECKPOINTS

ACCOUNT = "repack-bot"
CREATED = "2026-01-01T00:00:00.000Z"

_serial = count(1)


def new_id(length):
    return hashlib.sha1(b"%d" % next(_serial)).hexdigest()[:length]


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


HEALTHY = without(files_of(CHECKPOINTS / "ct-w4a16-g128-sym"), "expected.json")
BROKEN = HEALTHY | {"model.safetensors": HEALTHY["model.safetensors"][:-1]}
SHARDED = without(files_of(CHECKPOINTS / "ct-w4a16-sharded"), "expected.json")


class Refusal(Exception):
    def __init__(self, status, code):
        self.answer = Answer({"error": code}, status, {"X-Error-Code": code})


@dataclass
class Comment:
    author: str
    text: str
    id: str = field(default_factory=lambda: new_id(24))
    edits: int = 0
    hidden: bool = False

    def to_json(self):
        latest = {"raw": "This comment has been hidden" if self.hidden else self.text}
        data = {"edited": self.edits > 0, "hidden": self.hidden, "latest": latest}
        event = {"id": self.id, "type": "comment", "createdAt": CREATED}
        return event | {"author": {"name": self.author}, "data": data}


@dataclass
class Thread:
    number: int
    title: str
    author: str
    is_pull_request: bool
    comments: list
    status: str = "open"


@dataclass
class Repo:
    name: str
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    threads: dict = field(default_factory=dict)

    def commit(self, files, ref="refs/heads/main"):
        """Make `files` the whole content of `ref`. Returns the entry of a webhook's updatedRefs."""
        sha = new_id(40)
        self.commits[sha] = dict(files)
        old, self.refs[ref] = self.refs.get(ref), sha
        return {"ref": ref, "oldSha": old, "newSha": sha}

    def open_thread(self, title, author, text, is_pull_request=False):
        number = max(self.threads, default=0) + 1
        thread = Thread(number, title, author, is_pull_request, [Comment(author, text)])
        self.threads[number] = thread
        return thread

    def resolve(self, revision):
        sha = self.refs.get(revision) or self.refs.get(f"refs/heads/{revision}") or revision
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def reports(self):
        """Every comment by the token's account."""
        comments = (comment for thread in self.threads.values() for comment in thread.comments)
        return [comment for comment in comments if comment.author == ACCOUNT]
