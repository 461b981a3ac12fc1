"""A Hub repo at one commit: read by range requests, or downloaded through the usual cache."""

import glob
from collections.abc import Mapping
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
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from repack import limits
from repack.checkpoint.checkpoint import INDEX, is_weight_file, read_checkpoint
from repack.checkpoint.remote_calls import (
    TIMEOUT_SECONDS,
    HubUnavailableError,
    call_hub,
    offline_error,
)
from repack.errors import HubError

SIDE_BYTES = 128 << 20
"""The most that a side file, or a folder of them, may weigh and still be downloaded."""

_EXPORT_SUFFIXES = (".onnx", ".onnx_data", ".tflite", ".ot", ".mlmodel", ".npz", ".nemo")


class _Entry(msgspec.Struct):
    type: str
    path: str
    size: int = 0


class RemoteStore:
    """Lists every top-level file whether or not it is downloaded, so all depths see one repo."""

    def __init__(self, repo_id: str, commit: str, revision: str | None = None) -> None:
        self.label = repo_id
        self.revision = revision
        self.commit = commit
        self.folder: Path | None = None
        self.files: Mapping[str, int] = list_files(repo_id, commit)
        self._read_whole: dict[str, bytes] = {}

    def read(self, name: str, start: int, length: int) -> bytes:
        length = min(length, self.files[name] - start)
        if length <= 0:
            return b""
        if name in self._read_whole:
            return self._read_whole[name][start : start + length]
        content = call_hub(self.label, partial(self._read, name, start, length))
        if length == self.files[name] <= limits.CONFIG_BYTES:
            self._read_whole[name] = content
        return content

    def needed_files(self) -> dict[str, int]:
        """The model's own shards and side files, without other copies of the weights."""
        entries: dict[str, dict[str, int]] = {}
        for path, size in list_files(self.label, self.commit, recursive=True).items():
            entries.setdefault(path.partition("/")[0], {})[path] = size
        needed = {name: self.files[name] for name in read_checkpoint(self).shards}
        for name, files in entries.items():
            if name == INDEX or _is_side_entry(name, files):
                needed.update(files)
        return needed

    def download(self) -> None:
        patterns = [glob.escape(name) for name in self.needed_files()]
        snapshot = call_hub(
            self.label,
            lambda: snapshot_download(self.label, revision=self.commit, allow_patterns=patterns),
        )
        self.folder = Path(snapshot)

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
        with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            return self._take_range(response, name, start, length)

    def _take_range(self, response: httpx.Response, name: str, start: int, length: int) -> bytes:
        """Bytes that may not be the file's own must never be judged as damage to it."""
        size = self.files[name]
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


def open_remote(repo_id: str, revision: str | None, *, download: bool) -> RemoteStore:
    store = RemoteStore(repo_id, _pin(repo_id, revision), revision)
    if download:
        store.download()
    return store


class Revision(msgspec.Struct, frozen=True):
    repo_id: str
    """The repo's name today, which differs from the one asked for if it has moved."""

    commit: str
    private: bool


def look_up(repo_id: str, revision: str | None) -> Revision:
    ask = partial(HfApi().model_info, repo_id, revision=revision, timeout=TIMEOUT_SECONDS)
    try:
        info = call_hub(repo_id, ask)
    except (KeyError, TypeError):
        raise HubError(f"{repo_id}: {constants.ENDPOINT} does not answer like a Hub.") from None
    if not info.sha:
        raise HubError(f"{repo_id} has no commits.")
    return Revision(info.id, info.sha, bool(info.private))


def list_files(repo_id: str, commit: str, *, recursive: bool = False) -> dict[str, int]:
    if constants.is_offline_mode():
        try:
            cached = get_cached_repo_tree(repo_id, revision=commit)
        except errors.CachedRepoTreeNotFoundError:
            raise offline_error(repo_id) from None
        sizes = {file.path: file.size for file in cached if recursive or "/" not in file.path}
    else:
        sizes = call_hub(repo_id, partial(_fetch_tree, repo_id, commit, recursive))
    return dict(sorted(sizes.items()))


def _fetch_tree(repo_id: str, commit: str, recursive: bool) -> dict[str, int]:
    """`HfApi.list_repo_tree` has no time-out, and can wait out a rate limit for 25 minutes."""
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo_id}/tree/{commit}" + (
        "?recursive=true" if recursive else ""
    )
    entries: list[_Entry] = []
    while url:
        response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(response)
        entries += msgspec.convert(response.json(), list[_Entry])
        url = response.links.get("next", {}).get("url")
    return {entry.path: entry.size for entry in entries if entry.type == "file"}


def _pin(repo_id: str, revision: str | None) -> str:
    if not constants.is_offline_mode():
        return look_up(repo_id, revision).commit
    try:
        return HfApi().resolve_revision(repo_id, revision=revision, local_files_only=True).resolved
    except (errors.RevisionResolutionError, errors.HFValidationError):
        raise offline_error(repo_id) from None


def _is_side_entry(name: str, files: Mapping[str, int]) -> bool:
    return (
        not name.startswith(".")
        and sum(files.values()) <= SIDE_BYTES
        and not any(is_weight_file(path) or path.endswith(_EXPORT_SUFFIXES) for path in files)
    )
