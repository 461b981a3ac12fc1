"""The real server and its real child, through huggingface_hub, to a stand-in Hub."""

import json
import os
import sqlite3
import subprocess
import threading
from contextlib import closing

import psutil
import pytest
from markdown_it import MarkdownIt

from repack.hub.webhook.payload import PAYLOAD_BYTES
from tests.support.hub_models import ACCOUNT, BROKEN, HEALTHY
from tests.support.hub_webhook import (
    REPACK,
    SECRET,
    Server,
    discussion_payload,
    push_payload,
    wait_for,
)
from tests.support.loopback import Answer
from tests.support.stand_in_hub import TOKEN, StandInHub

NAME = "acme/model"
WATCH = ("--watch", "acme")
SIGNED = {"X-Webhook-Secret": SECRET}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    targets = ("--gpu", "a100", "--target", "tp=1", "--target", "gpu=h100")
    with (
        StandInHub() as hub,
        Server(hub, tmp_path_factory.mktemp("serve"), *WATCH, *targets) as server,
    ):
        yield hub, server


def push(server, repo, files, ref="refs/heads/main"):
    payload = push_payload(repo.name, repo.commit(files, ref))
    assert server.deliver(payload) == (202, {"queued": 1})
    return payload


def test_a_report_is_posted_and_then_edited(running):
    hub, server = running
    repo = hub.add_repo("acme/story", private=True)
    first = push(server, repo, BROKEN)
    server.finish()
    (report,) = repo.reports()
    for expected in ("FAIL", "truncated", "A100", "H100", repo.resolve("main")[:7]):
        assert expected in report.text

    for scope in ("discussion", "discussion.comment"):
        echo = discussion_payload(repo.name, scope, 1, report.text)
        assert server.deliver(echo) == (200, {"ignored": "not a push"})
    push(server, repo, HEALTHY)
    server.finish()
    assert server.deliver(first, "late")[0] == 202
    assert server.deliver(first, "late") == (200, {"ignored": "a replay"})
    server.finish()

    assert repo.reports() == [report]
    assert report.edits == 1
    assert "PASS" in report.text and "FAIL" not in report.text
    assert repo.threads[1].status == "closed"
    assert all(repo.name in write.path for write in hub.seen("POST") if b"story" in write.body)
    assert "story" not in str(server.request("GET", "/health"))
    assert server.state.stat().st_mode & 0o077 == 0


def test_names_stay_text_in_a_pull_request(running):
    hub, server = running
    repo = hub.add_repo("acme/hostile", HEALTHY)
    thread = repo.open_thread("A change", "stranger", "", is_pull_request=True)
    name = "<script>alert(1)</script> @everyone `[a](http://b.example)\n\n# <!-- repack report -->"
    header = json.dumps({name: {"dtype": "?", "shape": [], "data_offsets": [0, 0]}}).encode()
    weights = len(header).to_bytes(8, "little") + header
    push(server, repo, HEALTHY | {"model.safetensors": weights}, f"refs/pr/{thread.number}")
    server.finish()

    assert [comment.author for comment in thread.comments] == ["stranger", ACCOUNT]
    blocks = MarkdownIt().parse(thread.comments[1].text)
    inline = [token for block in blocks for token in block.children or ()]
    code = " ".join(token.content for token in inline if token.type == "code_inline")
    assert "<script>" in code and "@everyone" in code
    prose = " ".join(token.content for token in inline if token.type == "text")
    assert not set("@<[") & set(prose)
    assert not {"html_inline", "link_open", "image"} & {token.type for token in inline}
    assert sum(block.type == "html_block" for block in blocks) == 2  # repack's own markers


def test_rate_limits_and_server_errors_are_retried(running):
    hub, server = running
    repo = hub.add_repo("acme/flaky")
    hub.fail("GET .*flaky/revision", 429)
    hub.fail("GET .*flaky/resolve/.*safetensors", 503)
    hub.fail("POST .*flaky/discussions", 429)
    hub.fail("POST .*flaky/discussions", 502, after_acting=True)
    push(server, repo, BROKEN)
    server.finish()
    (report,) = repo.reports()
    assert "truncated" in report.text
    assert len(hub.seen("POST .*flaky/discussions")) == 2


def test_credentials_stay_out_of_logs_and_the_database(running):
    hub, server = running
    repo = hub.add_repo("acme/echo")
    echo = lambda request, _: Answer({"error": request.headers["Authorization"]}, 403)  # noqa: E731
    hub.intercept("acme/echo", echo)
    server.request("POST", f"/webhook?secret={SECRET}", "{}", SIGNED)
    push(server, repo, BROKEN)
    server.finish()
    assert "Bearer [token]" in server.log
    stored = b"".join(path.read_bytes() for path in server.state.glob("jobs.sqlite*"))
    for credential in (TOKEN, SECRET):
        assert credential not in server.log and credential.encode() not in stored


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({}, "{}", 401),
        ({"X-Webhook-Secret": ""}, "{}", 401),
        ({"X-Webhook-Secret": SECRET[:-1]}, "{}", 401),
        ({"X-Webhook-Secret": SECRET + "\xe9"}, "{}", 401),
        (SIGNED | {"Content-Length": str(1 << 40)}, None, 413),
        (SIGNED, (b" " * 1024,) * (PAYLOAD_BYTES // 1024 + 1), 413),
        (SIGNED, '{"event": ', 400),
        (SIGNED, "[]", 400),
        (SIGNED, '{"a":' * 100_000, 400),
        (SIGNED, b"\xff\xfe", 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_are_refused(running, headers, body, status):
    _, server = running
    before = server.jobs()
    answer = server.request("POST", "/webhook", body, headers)
    assert (answer[0], list(answer[1])) == (status, ["error"])
    assert server.jobs() == before


def test_kill_9_loses_no_job_and_posts_nothing_twice(hub, tmp_path):
    first, second = hub.add_repo("acme/first"), hub.add_repo("acme/second")
    checking, posted, released = (threading.Event() for _ in range(3))

    def hold(reached):
        def handle(_, usual):
            answer = usual()
            reached.set()
            released.wait()
            return answer

        return handle

    hub.intercept("GET .*first/resolve/.*safetensors", hold(checking))
    hub.intercept("POST .*first/discussions", hold(posted))
    with Server(hub, tmp_path, *WATCH) as server:
        push(server, first, BROKEN)
        push(server, second, BROKEN)
        assert checking.wait(120)
        (child,) = psutil.Process(server.process.pid).children()
        server.process.kill()
    wait_for(lambda: has_ended(child), 15)

    with Server(hub, tmp_path, *WATCH) as server:
        assert posted.wait(120)  # the Hub has the report, and the server never hears so
        server.process.kill()
    released.set()

    with Server(hub, tmp_path, *WATCH) as server:
        server.finish()
        assert server.jobs() == {"queued": 0, "waiting": 0, "done": 2, "failed": 0}
        assert list((server.state / "repack-downloads").iterdir()) == []
        rival = run_serve(*WATCH, "--port", "0", "--state", server.state, WEBHOOK_SECRET=SECRET)
    assert rival.returncode == 2 and "Another repack serve" in rival.stderr
    assert [len(first.reports()), len(second.reports()), len(hub.seen("POST"))] == [1, 1, 2]
    with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
        rows = database.execute("SELECT repo, verdict, discussion FROM reports").fetchall()
    assert rows == [(first.name, "fail", 1), (second.name, "fail", 1)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_serve(*arguments, **environment):
    return subprocess.run(
        [REPACK, "serve", "--host", "127.0.0.1", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_a_job_handles_one_payload_and_finds_its_earlier_report(hub, tmp_path):
    repo = hub.add_repo(NAME)
    for files in (BROKEN, HEALTHY):
        payload = json.dumps(push_payload(NAME, repo.commit(files)))
        job = run_serve("--state", tmp_path, REPACK_WATCH="other acme", WEBHOOK_PAYLOAD=payload)
        assert job.returncode == 0, job.stderr
    (report,) = repo.reports()
    assert report.edits == 1 and "PASS" in report.text
