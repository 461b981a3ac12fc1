"""`--endpoint`, against a stand-in on loopback. docs/probe.md has the run against a real server."""

import json

import pytest

import repack
from repack.errors import UnsupportedError
from repack.validate.probe.endpoint import KEY_VARIABLE, sample_endpoint
from repack.validate.probe.result import Completion
from repack.workers import no_progress
from tests.support.editing import edit_json
from tests.support.loopback import Answer, LoopbackServer

SENSE = " a city on the Seine, and home to about two million people."


class StandInEngine(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.models, self.refused, self.field = ["served"], {}, "content"
        self.reply = lambda prompt: SENSE

    def route(self, request):
        if request.method == "GET":
            return Answer({"data": [m if "root" in m else {"id": m} for m in self.models]})
        if request.path in self.refused:
            return Answer({"error": "no"}, self.refused[request.path])
        messages = request.json.get("messages")
        reply = self.reply(messages[0]["content"] if messages else request.json["prompt"])
        if not isinstance(reply, str):
            return Answer(reply)
        choice = {"message": {self.field: reply}} if messages else {"text": reply}
        return Answer({"choices": [choice | {"finish_reason": "length"}]})


@pytest.fixture
def server():
    with StandInEngine() as server:
        yield server


def check(folder, server):
    return repack.check(folder, endpoint=server.url, device="cpu", tokens=256)


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_a_server_that_talks_sense_passes(field, coder, server):
    server.field = field
    report = check(coder, server)
    assert report.verdict == "pass"
    assert {sample["output"] for sample in report.to_dict()["probe"]["endpoint_samples"]} == {SENSE}


@pytest.mark.parametrize("stuck", ["!" * 32, ""], ids=["bangs", "hidden token"])
def test_a_fault_on_short_prompts_alone_is_an_error(stuck, coder, server):
    server.reply = lambda prompt: stuck if len(prompt) < 10 else SENSE
    [found] = [found for found in check(coder, server).findings if found.severity == "error"]
    assert (found.code, found.blame) == ("endpoint-degenerate", "target")
    assert "2 of 8 prompts, of 3 to 5 characters" in found.message


def test_a_server_that_always_stops_at_once_fails(coder, server):
    server.reply = lambda prompt: {"choices": [{"text": "", "finish_reason": "stop"}]}
    assert "writes nothing" in check(coder, server).findings[0].message


def test_a_looping_server_fails_even_if_the_checkpoint_cannot_run(coder_copy, server):
    (coder_copy / "tokenizer.json").unlink()
    assert check(coder_copy, server).outcome.gaps.keys() == {"probe"}
    server.reply = lambda prompt: "Well," + " round and round" * 8
    report = check(coder_copy, server)
    assert report.verdict == "fail"
    assert "8 of 8 samples loop" in repr(report.findings)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
def test_any_usual_url_the_served_name_and_the_key(path, server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    server.models = ["other", "org/mine"]
    sample_endpoint(server.url + path, "./mine", no_progress)
    routes = "/v1/completions", "/v1/chat/completions"
    sent = {(r.path, r.json["model"], r.headers["Authorization"]) for r in server.seen("POST")}
    assert sent == {(route, "org/mine", "Bearer key") for route in routes}


def test_a_missing_route_is_noted(server):
    server.refused = {"/v1/completions": 404}
    result = sample_endpoint(server.url, "mine", no_progress)
    [note] = result.notes
    assert len(result.endpoint_samples) == 3
    assert "/v1/completions: HTTP 404" in note


@pytest.mark.parametrize(
    ("status", "message"), [(401, KEY_VARIABLE), (404, "HTTP 404"), (500, "HTTP 500")]
)
def test_a_refusal_is_never_a_pass(status, message, coder, server):
    server.refused = dict.fromkeys(("/v1/completions", "/v1/chat/completions"), status)
    report = check(coder, server)
    assert report.verdict == "incomplete"
    assert message in json.dumps(report.to_dict())


@pytest.mark.parametrize("reply", [[], {"choices": []}, {"choices": [{"text": 3}]}])
def test_a_reply_of_another_shape_is_explained(reply, server):
    server.reply = lambda prompt: reply
    with pytest.raises(UnsupportedError, match=r"--endpoint .*/v1/completions: .*reply"):
        sample_endpoint(server.url, "mine", no_progress)


@pytest.mark.parametrize(
    ("output", "loops", "stuck"),
    [
        (SENSE, False, False),
        (" Paris. The capital of France is Paris. The capital of France is Paris.", False, False),
        ("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12", False, False),
        ("Well, it" + " is a" * 14 + " i", True, False),
        ("\n" * 32, True, False),
        ("<|endoftext|>" * 32, True, True),
    ],
)
def test_what_counts_as_stuck(output, loops, stuck):
    sample = Completion("", output)
    assert (sample.is_looping, sample.is_stuck) == (loops, stuck)


@pytest.mark.parametrize("source", ["", "config.json"])
def test_the_server_is_asked_even_if_the_weights_cannot_be_read(coder_copy, server, source):
    with edit_json(coder_copy / "config.json") as config:
        config["quantization_config"] = {"quant_method": "torchao"}
    report = check(coder_copy / source, server)
    assert (report.verdict, len(report.probe.endpoint_samples)) == ("incomplete", 8)
    server.reply = lambda prompt: "!" * 32
    assert [error.code for error in check(coder_copy / source, server).outcome.errors] == [
        "endpoint-degenerate"
    ]


def test_the_root_chooses_the_model_and_another_root_clears_nothing(coder, server, tmp_path):
    other = {"id": coder.name, "root": str(tmp_path)}
    server.models = [other, {"id": "production", "root": str(coder)}]
    assert check(coder, server).verdict == "pass"
    assert {request.json["model"] for request in server.seen("POST")} == {"production"}
    server.models = [other]
    report = check(coder, server)
    assert (report.verdict, report.findings[0].code) == ("incomplete", "endpoint-other-model")


@pytest.mark.parametrize(
    ("name", "root", "is_other"),
    [
        ("chat", "org/mine", False),
        ("chat", "/cache/models--org--mine/snapshots/0a1b", False),
        ("mine", "/mounted/elsewhere", False),
        ("chat", "/mounted/elsewhere", True),
        ("org/mine", "org/theirs", True),
    ],
)
def test_a_root_on_another_machine(server, name, root, is_other):
    server.models = [{"id": name, "root": root}]
    result = sample_endpoint(server.url, "org/mine", no_progress)
    assert result.other_served_model == (root if is_other else None)
