"""A Hub repo at one commit: read by range requests, or downloaded through the usual cache."""

import glob
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, httpx, parse_hf_uri  # type: ignore[attr-defined]

from repack import limits
from repack.checkpoint import remote_calls
from repack.checkpoint.checkpoint import read_checkpoint
from repack.checkpoint.manifest import CONFIG, is_hidden
from repack.checkpoint.model_files import side_files
from repack.checkpoint.remote_calls import HubUnavailableError, call_hub, offline_error
from repack.checkpoint.store import FolderStore, top_level
from repack.errors import HubError, SourceError, UsageError


class _TreeEntry(msgspec.Struct):
    type: str
    path: str
    size: int = 0


class RemoteStore:
    """Lists every file whether or not it is downloaded, so all depths see one repo."""

    def __init__(self, repo_id: str, commit: str, revision: str | None = None) -> None:
        self.label = repo_id
        self.revision = revision
        self.commit = commit
        self.folder: Path | None = None
        self.tree = list_files(repo_id, commit)
        self.files = top_level(self.tree)
        self._read_whole: dict[str, bytes] = {}

    def read(self, name: str, start: int, length: int) -> bytes:
        length = min(length, self.tree[name] - start)
        if length <= 0:
            return b""
        if name in self._read_whole:
            return self._read_whole[name][start : start + length]
        content = call_hub(self.label, partial(self._read, name, start, length))
        if length == self.tree[name] <= limits.CONFIG_BYTES:
            self._read_whole[name] = content
        return content

    def needed_files(self) -> dict[str, int]:
        """What it takes to check and to run the model."""
        checkpoint = read_checkpoint(self)
        return {name: self.tree[name] for name in (*checkpoint.shards, *side_files(checkpoint))}

    def download(self) -> None:
        if constants.is_offline_mode():
            self._find_in_cache(self.needed_files())
        else:
            self._download(self.needed_files())

    def download_all(self) -> None:
        """Every visible file, or in offline mode those that the cache has."""
        self.download()
        if not constants.is_offline_mode():
            self._download(name for name in self.tree if not is_hidden(name))

    def _find_in_cache(self, names: Iterable[str]) -> None:
        for name in names:
            cached = try_to_load_from_cache(self.label, name, revision=self.commit)
            if not isinstance(cached, str):
                raise offline_error(self.label)
            self.folder = Path(cached).parents[name.count("/")]

    def _download(self, names: Iterable[str]) -> None:
        patterns = [glob.escape(name) for name in names]
        snapshot = call_hub(
            self.label,
            lambda: snapshot_download(self.label, revision=self.commit, allow_patterns=patterns),
        )
        self.folder = Path(snapshot)
        # A download by commit records no branch, and offline mode would not find it again.
        ref = self.folder.parent.parent / "refs" / (self.revision or constants.DEFAULT_REVISION)
        if self.revision != self.commit:
            with suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)

    def _read(self, name: str, start: int, length: int) -> bytes:
        cached = try_to_load_from_cache(self.label, name, revision=self.commit)
        if isinstance(cached, str):
            with Path(cached).open("rb") as file:
                file.seek(start)
                return file.read(length)

        url = hf_hub_url(self.label, name, revision=self.commit)
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + length - 1}",
            "Accept-Encoding": "identity",
        }
        with get_session().stream("GET", url, headers=headers) as response:
            hf_raise_for_status(response)
            return self._take_range(response, name, start, length)

    def _take_range(self, response: httpx.Response, name: str, start: int, length: int) -> bytes:
        """Bytes that may not be the file's own must never be judged as damage to it."""
        size = self.tree[name]
        is_whole = length == size
        if response.status_code == 206:
            end = start + length - 1
            fits = response.headers.get("Content-Range") == f"bytes {start}-{end}/{size}"
            skip = 0
        else:  # the range was ignored, so hang up once it has gone by
            fits = is_whole or response.headers.get("Content-Length") == str(size)
            skip = start
        content = bytearray()
        for chunk in response.iter_bytes() if fits else ():
            content += chunk
            if len(content) > skip + length:
                break
        if not fits or len(content) > size:
            raise HubUnavailableError(
                f"{self.label}: the answer for {name} is not the file that the Hub lists. "
                "A proxy may be in the way."
            )
        if len(content) < skip + length:
            raise HubUnavailableError(f"{self.label}: the transfer of {name} was cut short.")
        return bytes(content[skip : skip + length])


def open_remote(source: str, revision: str | None) -> RemoteStore:
    """`source` is a repo's id, or its `hf://` or web address."""
    repo_id, revision = _parse_address(source, revision)
    try:
        commit = _pin(repo_id, revision)
    except HubError as error:
        if "/" in repo_id:
            raise
        raise SourceError(f"{repo_id}: no such file or folder. As a Hub id: {error}") from None
    return RemoteStore(repo_id, commit, revision)


def _parse_address(source: str, revision: str | None) -> tuple[str, str | None]:
    if source.count("/") < 2:
        return source, revision
    try:
        address = parse_hf_uri(source, endpoint=constants.ENDPOINT)
    except ValueError:
        raise UsageError(f"{source[:200]} is not the address of a repo on the Hub") from None
    if address.type != "model" or address.path_in_repo not in ("", CONFIG):
        raise UsageError(f"{source[:200]} is not the top of a model repo")
    if revision and address.revision not in (None, revision):
        raise UsageError(f"{source[:200]} names another revision than --revision {revision}")
    return address.id, revision or address.revision


class Revision(msgspec.Struct, frozen=True):
    repo_id: str
    """The repo's name today, which differs from the one asked for if it has moved."""

    commit: str
    private: bool


def look_up(repo_id: str, revision: str | None) -> Revision:
    ask = partial(
        HfApi().model_info, repo_id, revision=revision, timeout=remote_calls.TIMEOUT_SECONDS
    )
    try:
        # A name without an owner is most often a mistyped folder, which is not worth a retry.
        info = call_hub(repo_id, ask, repeatable="/" in repo_id)
    except (KeyError, TypeError):
        raise HubError(f"{repo_id}: {constants.ENDPOINT} does not answer like a Hub.") from None
    if not info.sha:
        raise HubError(f"{repo_id} has no commits.")
    return Revision(info.id, info.sha, bool(info.private))


def list_files(repo_id: str, commit: str) -> Mapping[str, int]:
    if constants.is_offline_mode():
        sizes = _cached_tree(repo_id, commit)
    else:
        sizes = call_hub(repo_id, partial(_fetch_tree, repo_id, commit))
    return dict(sorted(sizes.items()))


def _cached_tree(repo_id: str, commit: str) -> Mapping[str, int]:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path: file.size for file in get_cached_repo_tree(repo_id, revision=commit)}
    # Files that were fetched one by one, as transformers does, leave no listing of the repo.
    config = try_to_load_from_cache(repo_id, CONFIG, revision=commit)
    if isinstance(config, str):
        cached = read_checkpoint(FolderStore(Path(config).parent))
        if cached.manifest.shards and not cached.manifest.absent_shards:
            return cached.store.tree
    raise offline_error(repo_id)


def _fetch_tree(repo_id: str, commit: str) -> Mapping[str, int]:
    """`HfApi.list_repo_tree` can wait out a rate limit for 25 minutes."""
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo_id}/tree/{commit}?recursive=true"
    entries: list[_TreeEntry] = []
    while url:
        response = get_session().get(url, headers=build_hf_headers())
        hf_raise_for_status(response)
        entries += msgspec.convert(response.json(), list[_TreeEntry])
        url = response.links.get("next", {}).get("url")
    return {entry.path: entry.size for entry in entries if entry.type == "file"}


def _pin(repo_id: str, revision: str | None) -> str:
    if not constants.is_offline_mode():
        return look_up(repo_id, revision).commit
    try:
        return HfApi().resolve_revision(repo_id, revision=revision, local_files_only=True).resolved
    except (errors.RevisionResolutionError, errors.HFValidationError):
        raise offline_error(repo_id) from None
