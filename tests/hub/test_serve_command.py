import json
import logging
import socket

import pytest
from click.testing import CliRunner

from repack.engines.fleet import fleet_options
from repack.errors import RepackError
from repack.hub.commands import serve
from tests.support.hub_models import SHARDED, without
from tests.support.hub_webhook import SECRET, push_payload

WATCH = ["--watch", "acme"]


@pytest.fixture
def run(hub, tmp_path, monkeypatch):
    for name in ("", "huggingface_hub"):  # serve takes over the logging of its process
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])

    def run(arguments, **environment):
        arguments = ["--host", "127.0.0.1", "--port", "0", "--state", str(tmp_path), *arguments]
        environment = {"WEBHOOK_SECRET": SECRET} | environment
        return CliRunner().invoke(serve, arguments, env=environment, catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (WATCH, {"WEBHOOK_SECRET": None}, "Set WEBHOOK_SECRET"),
        (WATCH, {"WEBHOOK_SECRET": " "}, "Set WEBHOOK_SECRET"),
        (WATCH, {"HF_TOKEN": None}, "needs a Hub token"),
        (WATCH, {"WEBHOOK_PAYLOAD": "{"}, "Not a Hub webhook payload"),
        (["--watch", "*"], {}, "--watch takes an owner"),
        ([*WATCH, "--target", "tp=two"], {}, "tp needs a valid value"),
        ([*WATCH, "--target", "gpu"], {}, "gpu needs a valid value"),
        ([*WATCH, "--target", "colour=red"], {}, "'colour' is not one of"),
        ([*WATCH, "--target", "tp=0"], {}, "--tp must be"),
        ([*WATCH, "--memory-limit", "nan"], {}, "must be positive"),
    ],
)
def test_refuses_to_start(run, arguments, environment, message):
    with pytest.raises(RepackError, match=message):
        run(arguments, **environment)


def test_needs_something_to_watch(run):
    result = run([])
    assert result.exit_code == 2 and "--watch" in result.stderr


def test_a_busy_port(run):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(RepackError, match="Cannot listen"),
    ):
        run([*WATCH, "--port", str(taken.getsockname()[1])])


def test_the_default_address_is_loopback():
    assert serve.make_context("serve", list(WATCH)).params["host"] == "127.0.0.1"


def test_targets_build_on_the_shared_options():
    shared = {"tp": 1, "gpu": None, "engine": "vllm", "expert_parallel": False}
    assert fleet_options(["tp=4, gpu=4090", "engine=vllm==0.5.4,expert-parallel"], shared) == (
        shared | {"tp": 4, "gpu": "4090"},
        shared | {"engine": "vllm==0.5.4", "expert_parallel": True},
    )


@pytest.mark.parametrize(
    ("name", "status", "logged"),
    [
        ("stranger/model", 0, "not a watched repo"),
        ("acme/model", 0, "looks unfinished"),
        ("acme/unseen", 2, "no such model"),
    ],
)
def test_a_job_with_nothing_to_post(run, hub, name, status, logged):
    update = hub.add_repo("acme/model").commit(without(SHARDED, "model-00002-of-00004.safetensors"))
    result = run(WATCH, WEBHOOK_PAYLOAD=json.dumps(push_payload(name, update)))
    assert result.exit_code == status and logged in result.stderr
    assert hub.seen("POST") == []
