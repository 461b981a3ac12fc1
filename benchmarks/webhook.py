"""Sends a burst of deliveries to `repack serve`, kills it, and counts the jobs that it kept.

Run it from the repository's root: python -m benchmarks.webhook
"""

import argparse
import asyncio
import json
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.hub_models import BROKEN
from tests.support.hub_webhook import SECRET, Server, push_payload
from tests.support.stand_in_hub import StandInHub

TARGET_MILLISECONDS = 100


def encode(number, payload):
    body = json.dumps(payload)
    return (
        f"POST /webhook HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"X-Webhook-Secret: {SECRET}\r\nWebhook-Id: {number}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


async def send_all(port, requests, clients):
    """The status and milliseconds of each request, on a new connection as the Hub's would be."""
    answers, unsent = [], iter(requests)

    async def client():
        for request in unsent:
            started = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            status = int(re.match(rb"HTTP/1.1 (\d+)", await reader.read())[1])
            answers.append((status, 1000 * (time.perf_counter() - started)))
            writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deliveries", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=50)
    options = parser.parse_args()

    with StandInHub() as hub, tempfile.TemporaryDirectory() as folder:
        repos = [hub.add_repo(f"acme/model-{number}") for number in range(options.deliveries)]
        payloads = [push_payload(repo.name, repo.commit(BROKEN)) for repo in repos]
        requests = [encode(number, payload) for number, payload in enumerate(payloads)]
        with Server(hub, Path(folder), "--watch", "acme") as server:
            server.jobs()
            started = time.perf_counter()
            answers = asyncio.run(send_all(server.port, requests, options.clients))
            seconds = time.perf_counter() - started
            server.process.kill()
        with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
            stored = {name for (name,) in database.execute("SELECT repo FROM jobs")}

    times = [milliseconds for _, milliseconds in answers]
    accepted = sum(status == 202 for status, _ in answers)
    lost = len({repo.name for repo in repos} - stored)
    p99 = statistics.quantiles(times, n=100)[98]
    print(f"{len(answers):,} deliveries from {options.clients} clients in {seconds:.2f} s")
    print(f"accepted {accepted:,}, lost after kill -9 {lost:,}")
    print(f"median {statistics.median(times):.0f} ms, p99 {p99:.0f} ms, most {max(times):.0f} ms")
    return 0 if accepted == len(repos) and not lost and p99 < TARGET_MILLISECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
