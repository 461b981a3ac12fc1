"""Deliveries in the Hub's documented shapes, and a real `repack serve` to send them to."""

import json
import os
import re
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from tests.support.hub_models import new_id

SECRET = "a-secret-for-the-tests"
REPACK = Path(sys.executable).with_name("repack")
_ACCOUNT_ID = {"id": "61d2000c3c2083e1c08af22d"}


def payload(name, scope, action="update", repo_type="model", **rest):
    # No client knows this scheme, so a test fails if one of these URLs is followed.
    urls = {"web": f"unused:///{name}", "api": f"unused:///api/models/{name}"}
    repo = {"type": repo_type, "name": name, "id": "6366c000a2abcdf2fd69a080", "private": False}
    repo |= {"url": urls, "owner": _ACCOUNT_ID}
    if scope.startswith("repo"):
        repo["headSha"] = "c3" * 20
    event = {"action": action, "scope": scope}
    webhook = {"id": "6390e855e30d9209411de93b", "version": 3}
    return {"event": event, "repo": repo, "webhook": webhook, **rest}


def push_payload(name, *updated_refs, repo_type="model"):
    return payload(name, "repo.content", repo_type=repo_type, updatedRefs=list(updated_refs))


def discussion_payload(name, scope, number, text):
    url = {"web": f"unused:///{name}/discussions/{number}"}
    discussion = {"id": new_id(24), "title": "A title", "url": url, "status": "open"}
    discussion |= {"author": _ACCOUNT_ID, "num": number, "isPullRequest": False}
    comment = {"id": new_id(24), "author": _ACCOUNT_ID, "content": text, "hidden": False}
    return payload(name, scope, "create", discussion=discussion, comment=comment | {"url": url})


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Server:
    """`repack serve` in its own process, on loopback, talking to the stand-in Hub only."""

    def __init__(self, hub, folder, *arguments):
        self.state = folder / "state"
        self._log = folder / f"serve-{new_id(6)}.log"
        address = ["--host", "127.0.0.1", "--port", "0"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [REPACK, "serve", *address, "--state", self.state, "--settle", "0", *arguments],
                env=os.environ | hub.environment(folder / "hf-home") | {"WEBHOOK_SECRET": SECRET},
                stdout=log,
                stderr=log,
            )
        self.port = int(wait_for(self._announced_port)[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def request(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()

    def deliver(self, payload, delivery_id=None):
        headers = {"X-Webhook-Secret": SECRET, "Webhook-Id": delivery_id or new_id(24)}
        return self.request("POST", "/webhook", json.dumps(payload), headers)

    def jobs(self):
        return self.request("GET", "/health")[1]["jobs"]

    def finish(self):
        wait_for(lambda: self.jobs()["queued"] == 0)

    def _announced_port(self):
        assert self.process.poll() is None, self.log
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)", self.log)
