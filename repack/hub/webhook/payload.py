"""Reads the pushes out of a webhook delivery. Names and commits are all that is taken from it."""

import re
from dataclasses import dataclass

import msgspec

from repack import wording
from repack.errors import UsageError
from repack.hub.repo_name import is_repo_id
from repack.hub.webhook.settings import WebhookSettings

PAYLOAD_BYTES = 1 << 20

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_PULL_REQUEST = re.compile(r"refs/pr/([1-9][0-9]{0,8})")
_BRANCH = re.compile(r"refs/heads/(?!\.|.*\.\.)([^\x00-\x20\x7f~^:?*\[\\]{1,255})")


class PayloadError(UsageError):
    """A delivery is not what the Hub sends."""


@dataclass(frozen=True)
class Push:
    repo_id: str
    ref: str
    previous: str | None
    commit: str | None
    """None if the ref was deleted."""

    @property
    def pull_request(self) -> int | None:
        match = _PULL_REQUEST.fullmatch(self.ref)
        return int(match[1]) if match else None

    @property
    def revision(self) -> str:
        return self.ref.removeprefix("refs/heads/")

    def __str__(self) -> str:
        return f"{self.repo_id} {self.revision} {(self.commit or 'deleted')[:7]}"


@dataclass(frozen=True)
class Delivery:
    pushes: tuple[Push, ...] = ()
    ignored_because: str | None = None


class _Event(msgspec.Struct):
    scope: str


class _Repo(msgspec.Struct):
    type: str
    name: str


class _UpdatedRef(msgspec.Struct, rename="camel"):
    ref: str
    old_sha: str | None = None
    new_sha: str | None = None


class _Payload(msgspec.Struct, rename="camel"):
    event: _Event
    repo: _Repo
    updated_refs: list[_UpdatedRef] | None = None


_decode = msgspec.json.Decoder(_Payload).decode


def parse_delivery(body: bytes, settings: WebhookSettings) -> Delivery:
    if len(body) > PAYLOAD_BYTES:
        raise PayloadError(f"The payload is over the limit of {wording.size(PAYLOAD_BYTES)}")
    try:
        payload = _decode(body)
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"Not a Hub webhook payload: {error}") from None

    # repack only ever writes to discussions, so this also drops every event that it caused.
    if payload.event.scope.split(".")[:2] != ["repo", "content"]:
        return Delivery(ignored_because="not a push")
    if payload.repo.type != "model":
        return Delivery(ignored_because="not a model repo")
    if not (is_repo_id(payload.repo.name) and settings.watches(payload.repo.name)):
        return Delivery(ignored_because="not a watched repo")

    pushes = tuple(
        Push(payload.repo.name, update.ref, _commit(update.old_sha), _commit(update.new_sha))
        for update in payload.updated_refs or ()
        if _BRANCH.fullmatch(update.ref) or (_PULL_REQUEST.fullmatch(update.ref) and update.new_sha)
    )
    return Delivery(pushes, None if pushes else "no branch or pull request changed")


def _commit(sha: str | None) -> str | None:
    if sha is not None and not _COMMIT.fullmatch(sha):
        raise PayloadError("Not a Hub webhook payload: updatedRefs has a malformed commit hash")
    return sha
