import gzip
import threading
from contextlib import nullcontext
from math import inf
from unittest.mock import DEFAULT, Mock
from urllib.parse import urlencode

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save

import repack
from repack.checkpoint import remote, remote_calls
from repack.checkpoint.header import FIRST_READ
from repack.checkpoint.source import open_checkpoint
from repack.errors import HubError
from tests.support.hub_models import files_of, without
from tests.support.loopback import Answer
from tests.support.paths import CHECKPOINTS

NAME = "acme/model"
SHARDED = CHECKPOINTS / "ct-w4a16-sharded"
FILES = without(files_of(SHARDED), "expected.json")
SHARDS = sorted(name for name in FILES if name.endswith(".safetensors"))
PORTAL = b"<html>Sign in to this network</html>" * 9999
SHARD_READ = r"GET .*/resolve/.*safetensors$"


@pytest.fixture
def repo(hub):
    return hub.add_repo(NAME, FILES)


def layout(checkpoint):
    assert checkpoint.unreadable == {}
    tensors = checkpoint.tensors.values()
    return checkpoint.config, [(t.name, t.dtype, t.shape, t.file.name, t.offset) for t in tensors]


def assert_reads_like_the_folder(**options):
    assert layout(open_checkpoint(NAME, **options)) == layout(open_checkpoint(SHARDED))


def test_headers_take_one_range_of_each_shard(hub, repo):
    assert_reads_like_the_folder(download=False)
    reads = hub.seen(SHARD_READ)
    assert len(reads) == len(SHARDS)
    assert max(read.sent for read in reads) <= FIRST_READ


def test_shards_are_read_in_parallel(hub, repo):
    together = threading.Barrier(len(SHARDS), timeout=10)
    hub.intercept(SHARD_READ, lambda _, usual: (together.wait(), usual())[1], inf)
    assert_reads_like_the_folder(download=False)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_long_header_takes_a_second_range(hub, honours_ranges):
    content = save({f"layer.{n}.weight": np.zeros(99, np.float32) for n in range(3000)})
    hub.add_repo(NAME, {"config.json": b"{}", "model.safetensors": content})
    if not honours_ranges:
        hub.intercept(SHARD_READ, lambda *_: Answer(content), inf)
    assert len(open_checkpoint(NAME, download=False).tensors) == 3000
    last_byte = 7 + int.from_bytes(content[:8], "little")
    ranges = [read.headers["Range"] for read in hub.seen(SHARD_READ)]
    assert ranges == [f"bytes=0-{FIRST_READ - 1}", f"bytes={FIRST_READ}-{last_byte}"]


@pytest.mark.parametrize("download", [False, True])
def test_a_push_in_the_middle_is_not_seen(hub, repo, download):
    hub.intercept("/tree/", lambda _, usual: (repo.commit({"config.json": b"{"}), usual())[1])
    assert_reads_like_the_folder(download=download)


def test_a_pull_request_is_a_revision(hub):
    push = hub.add_repo(NAME).commit(FILES, "refs/pr/3")
    assert open_checkpoint(NAME, "refs/pr/3", download=False).store.commit == push["newSha"]


def test_download_takes_the_models_files_and_no_other_weights(hub):
    side = {"additional_chat_templates/tools [v2].jinja": b"c"}
    copies = ["pytorch_model.bin", "q4.gguf", "model.onnx", "onnx/model.onnx", "onnx/config.json"]
    copies += ["consolidated.safetensors", "model.safetensors", "original/model.pth", "demo.mp4"]
    others = dict.fromkeys(copies, b"copy")
    hub.add_repo(NAME, FILES | side | others)

    checkpoint = open_checkpoint(NAME)
    folder = checkpoint.store.folder
    paths = (path for path in folder.rglob("*") if path.is_file())
    assert {str(path.relative_to(folder)): path.read_bytes() for path in paths} == FILES | side
    assert checkpoint.store.label == NAME
    assert "pytorch_model.bin" in checkpoint.unread_weight_files
    for name, tensor in open_checkpoint(SHARDED).tensors.items():
        assert np.array_equal(checkpoint.tensors[name].raw(), tensor.raw())


def test_a_second_download_comes_from_the_cache(hub, repo):
    open_checkpoint(NAME)
    hub.requests.clear()
    assert_reads_like_the_folder()
    assert hub.seen("/resolve/") == []


@pytest.mark.parametrize("download", [False, True])
def test_damage_on_the_hub_is_damage(hub, download):
    hub.add_repo(NAME, FILES | {SHARDS[0]: FILES[SHARDS[0]][:-1], SHARDS[1]: b""})
    unreadable = open_checkpoint(NAME, download=download).unreadable
    assert list(unreadable) == SHARDS[:2]
    assert all("truncated" in message for message in unreadable.values())


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("pattern", [f"{NAME}$", "/tree/", "config.json", SHARD_READ])
def test_passing_failures_are_retried(hub, repo, status, pattern):
    hub.fail(pattern, status, times=3)
    assert_reads_like_the_folder(download=False)


def test_a_failed_download_is_retried(hub, repo):
    def fail_whole_reads_once(request, usual, failed=set()):  # noqa: B006
        if "Range" in request.headers or request.path in failed:
            return usual()
        failed.add(request.path)
        return Answer(status=502)

    hub.intercept(f"GET .*{SHARDS[0]}", fail_whole_reads_once, inf)
    assert_reads_like_the_folder()
    assert len(hub.seen(f"GET .*{SHARDS[0]}")) == 3


def cut_off(_, usual):
    answer = usual()
    return Answer(answer.body[:9], 206, answer.headers | {"Content-Length": len(answer.body)})


def short(_, usual):
    answer = usual()
    return Answer(answer.body[:9], 206, answer.headers)


@pytest.mark.parametrize("pattern", ["config.json", "index.json", SHARD_READ])
@pytest.mark.parametrize(
    ("handle", "message"),
    [
        (cut_off, "cannot reach"),
        (short, "cut short"),
        (lambda *_: Answer(PORTAL), "A proxy"),
        (lambda *_: Answer(gzip.compress(PORTAL), headers={"Content-Encoding": "gzip"}), "A proxy"),
        (lambda *_: Answer(status=503), "503 Service Unavailable"),
    ],
)
def test_a_network_failure_is_never_damage(hub, repo, pattern, handle, message):
    hub.intercept(pattern, handle, inf)
    with pytest.raises(HubError, match=message):
        open_checkpoint(NAME, download=False)


def test_a_check_asks_for_nothing_twice_and_no_rule_swallows_a_failure(hub, repo):
    assert repack.check(NAME).findings == repack.check(SHARDED, depth="headers").findings
    paths = [read.path for read in hub.seen("/resolve/")]
    assert len(paths) == len(set(paths)) > len(SHARDS)
    for path in paths:
        hub.fail(path, 403)
        with pytest.raises(HubError, match="403"):
            repack.check(NAME)


@pytest.mark.parametrize("pattern", [f"{NAME}$", "/tree/"])
@pytest.mark.parametrize("body", [b"<html>", b"{}", b"[1]", b"null"])
def test_an_endpoint_that_is_no_hub(hub, repo, pattern, body):
    hub.intercept(pattern, lambda *_: Answer(body), inf)
    with pytest.raises(HubError, match=NAME):
        open_checkpoint(NAME, download=False)


@pytest.mark.parametrize("pattern", [f"{NAME}$", "/tree/", SHARD_READ])
def test_a_silent_hub_times_out(hub, repo, monkeypatch, pattern):
    monkeypatch.setattr(remote_calls, "TIMEOUT_SECONDS", 0.05)
    over = threading.Event()
    hub.intercept(pattern, lambda _, usual: (over.wait(), usual())[1], inf)
    with pytest.raises(HubError, match="did not answer in time"):
        open_checkpoint(NAME, download=False)
    over.set()


def test_a_long_rate_limit_is_reported_at_once(hub, repo):
    hub.fail(NAME, 429, inf, {"RateLimit": '"api";r=0;t=212'})
    with pytest.raises(HubError, match=r"rate-limiting .* in 212 s"):
        open_checkpoint(NAME, download=False)
    assert len(hub.seen(NAME)) == 1


def test_a_private_repo_needs_a_token(hub, monkeypatch):
    hub.add_repo(NAME, FILES, private=True)
    assert_reads_like_the_folder(download=False)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(HubError, match="If it is private, run `hf auth login`"):
        open_checkpoint(NAME, download=False)


@pytest.mark.parametrize("download", [False, True])
@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/absent", None, "no such model"),
        ("acme/gated", None, "is gated. Ask for access"),
        (NAME, "v9", "no such branch, tag or commit"),
        ("acme/a--b", None, "Cannot have --"),
    ],
)
def test_each_refusal_has_its_message(hub, repo, name, revision, message, download):
    hub.add_repo("acme/gated", FILES, gated=True)
    with pytest.raises(HubError, match=message):
        open_checkpoint(name, revision, download=download)


def test_a_token_that_cannot_be_sent_is_not_quoted(hub, repo, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\x0bvalue\N{SNOWMAN}")
    with pytest.raises(HubError, match="cannot be sent") as caught:
        open_checkpoint(NAME, download=False)
    assert "hf_secret" not in str(caught.value)


@pytest.mark.parametrize("download", [False, True])
def test_offline_mode_reads_a_whole_cached_copy_only(hub, repo, monkeypatch, download):
    def offline(*patterns):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        if patterns:
            snapshot_download(NAME, allow_patterns=list(patterns))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    for cached in ((), ("*.json", SHARDS[0])):
        offline(*cached)
        with pytest.raises(HubError, match="offline mode is on"):
            open_checkpoint(NAME, download=download)
    offline("*")
    assert_reads_like_the_folder(download=download)


def test_the_serve_line_names_the_revision_that_was_checked(hub, repo):
    repo.commit(FILES, "refs/pr/4")
    assert repack.check(NAME).serve_command == f"vllm serve {NAME}"
    pinned = repack.check(NAME, revision="refs/pr/4").serve_command
    assert pinned == f"vllm serve {NAME} --revision refs/pr/4"


@pytest.mark.parametrize("revision", [None, "refs/pr/2"])
def test_offline_mode_finds_our_own_download(hub, monkeypatch, tmp_path, revision):
    repo = hub.add_repo(NAME, FILES | {"README.md": b"# Card", "pytorch_model.bin": b"old"})
    repo.commit(repo.files(), "refs/pr/2")
    open_checkpoint(NAME, revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert repack.check(NAME, revision=revision, depth="weights").verdict == "pass"
    fixed = repack.fix(NAME, tmp_path / "out", revision=revision)
    assert fixed.outcome.left_behind == ["README.md", "pytorch_model.bin"]


def test_offline_mode_reads_files_that_were_fetched_one_by_one(hub, repo, monkeypatch):
    for name in sorted(FILES, key=SHARDS[-1].__eq__):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(HubError, match="offline mode is on"):
            open_checkpoint(NAME)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_reads_like_the_folder()


@pytest.mark.parametrize(
    ("address", "flags"),
    [
        ("hf://acme/model", ""),
        ("hf://acme/model@refs/pr/1", " --revision refs/pr/1"),
        ("{}/acme/model", ""),
        ("{}/acme/model/tree/main", " --revision main"),
    ],
)
def test_a_repo_may_be_named_by_its_address(hub, repo, address, flags):
    repo.commit(FILES, "refs/pr/1")
    assert repack.check(address.format(hub.url)).serve_command == f"vllm serve {NAME}{flags}"


@pytest.mark.parametrize("address", ["hf://datasets/acme/model", "hf://acme/model/sub", "hf://"])
def test_an_address_of_something_else_is_refused(hub, address):
    with pytest.raises(repack.UsageError, match=address):
        repack.check(address)
    assert hub.seen("/api/models") == []


def test_a_name_without_an_owner_is_tried_on_the_hub(hub, repo):
    def redirect(request, _):
        moved = request.path.replace("/gpt2", f"/{NAME}")
        return Answer(status=307, headers={"Location": f"{moved}?{urlencode(request.query)}"})

    hub.intercept("/gpt2", redirect, inf)
    assert repack.check("gpt2").verdict == "pass"
    with pytest.raises(repack.SourceError, match="lama: no such file or folder"):
        repack.check("lama")


def test_fix_keeps_the_other_weights_of_a_repo(hub, tmp_path):
    hub.add_repo(NAME, FILES | {"2_Dense/model.safetensors": b"head"})
    repack.fix(NAME, tmp_path / "out")
    assert (tmp_path / "out" / "2_Dense" / "model.safetensors").read_bytes() == b"head"


@pytest.mark.parametrize(
    ("message", "calls"),
    [
        ("Network error: HTTP status server error (503 Service Unavailable), domain: cas", 2),
        ("Data processing error: CAS service error : Reqwest Error: connection reset", 2),
        ("Network error: HTTP status client error (403 Forbidden), domain: cas", 1),
        ("No space left on device (os error 28)", 1),
    ],
)
def test_a_failure_of_xet_is_retried_if_it_may_pass(hub, repo, monkeypatch, message, calls):
    download = Mock(wraps=snapshot_download, side_effect=[RuntimeError(message), DEFAULT])
    monkeypatch.setattr(remote, "snapshot_download", download)
    with pytest.raises(HubError) if calls == 1 else nullcontext():
        assert_reads_like_the_folder()
    assert download.call_count == calls
