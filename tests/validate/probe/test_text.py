"""Which tokens are scored: the user's file, the budget and the chat template."""

import math
import random

import pytest
import torch
import transformers

import repack
from repack.errors import UsageError
from repack.model import chat_template
from repack.validate.probe import text, windows
from repack.validate.probe.options import ProbeOptions
from tests.support.editing import edit_json
from tests.support.networks import TEXT, save_network
from tests.support.paths import CHECKPOINTS

LINES = "Zwölf Boxkämpfer\njagen Viktor\n\nquer über den Deich.\n"


def probe(folder, **options):
    return repack.check(folder, device="cpu", **options).to_dict()["probe"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_mark_and_line_ends_change_nothing(encoding, line_end, tmp_path):
    (tmp_path / "t").write_bytes(LINES.replace("\n", line_end).encode(encoding))
    assert text.read_user_text(tmp_path / "t") == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES.encode("cp1252"), "not UTF-8"),
        (LINES.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "NUL"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        (b"a", "too short"),
        (b"a" * 101, "over the limit"),
    ],
)
def test_a_file_that_cannot_be_scored_says_why(content, message, coder, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "TEXT_CHARACTERS", 100)
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        probe(coder, text=tmp_path / "t")


@pytest.mark.parametrize(
    "options",
    [{"tokens": 0}, {"tokens": 99.5}, {"device": "tpu"}, {"text": "absent"}, {"endpoint": "a:80"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        ProbeOptions(**options)


@pytest.mark.parametrize("has_bos", [False, True])
def test_perplexity_is_transformers_own_over_windows(has_bos, tmp_path):
    network = save_network(tmp_path, "llama", **TEXT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, bos_token="Ā")
    tokenizer.add_bos_token = has_bos
    tokenizer.save_pretrained(tmp_path)
    content = text.read_passage("arithmetic")
    (tmp_path / "t").write_text(content)

    step, nats, count = TEXT["max_position_embeddings"] - has_bos, 0, 0
    for start in range(0, len(content), step):  # a token is a byte
        ids = tokenizer(content[start : start + step], return_tensors="pt").input_ids
        with torch.no_grad():
            nats += network(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    found = probe(tmp_path, text=tmp_path / "t", dtype="float16")
    assert (found["tokens"], found["bytes"]) == (count, count)
    assert (count == len(content)) == has_bos
    assert found["perplexity"] == pytest.approx(math.exp(nats / count), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(nats / count / math.log(2), rel=1e-4)


def test_hard_text_does_not_fail_a_healthy_model(coder, tmp_path):
    (tmp_path / "t").write_text(random.Random(0).randbytes(100).hex())
    report = repack.check(coder, text=tmp_path / "t", device="cpu")
    assert report.verdict == "pass"
    assert report.to_dict()["probe"]["tokens"] == 198  # two windows, less their first
    assert report.to_dict()["probe"]["bits_per_byte"] > 4


def test_easy_text_does_not_clear_a_model_that_only_echoes(tmp_path):
    (tmp_path / "t").write_text("a" * 300)
    report = repack.check(CHECKPOINTS / "ct-sparse24-dense", text=tmp_path / "t", device="cpu")
    assert "low-quality" in {finding.code for finding in report.findings}


@pytest.mark.parametrize("tokens", [16, 100, 256, 700])
def test_tokens_sets_how_many_are_scored(tokens, coder, tmp_path):
    (tmp_path / "t").write_text(text.read_passage("english"))
    assert probe(coder, tokens=tokens)["tokens"] == tokens
    found = probe(coder, tokens=tokens, text=tmp_path / "t")
    assert found["tokens"] == tokens
    assert "Only the start" in found["notes"][0]


def test_a_huge_model_gets_some_of_every_passage():
    budget = windows.default_budget(seconds_per_token=10)
    assert windows.share_out(budget, [1000] * 8) == [32] * 8
    assert windows.share_out(100, [500, 10, 500]) == [45, 10, 45]


def test_the_chat_passage_follows_the_template(coder, coder_copy):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (coder_copy / "chat_template.jinja").write_text(template)
    plain, chat = (probe(folder)["passages"] for folder in (coder, coder_copy))
    assert chat["chat"]["tokens"] == 128 - len("<user>Why do we have seasons?<assistant>")
    assert chat["code"] == pytest.approx(plain["code"], rel=0.02)


@pytest.mark.parametrize(
    "template",
    [
        "{% if %}",
        "{{ raise_exception('no') }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_broken_template_is_noted_and_left_out(template, coder_copy, monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS", 1)
    with edit_json(coder_copy / "tokenizer_config.json") as config:
        config["chat_template"] = template
    [note] = probe(coder_copy, tokens=64)["notes"]
    assert "without a chat template" in note
