"""Options as users type them, and the defaults that they override."""

import json

import pytest

import repack
from tests.support.editing import copy_checkpoint, edit_json
from tests.test_cli import HEALTHY, run

HEADERS = ("--depth", "headers")


@pytest.fixture
def truncating(tmp_path):
    folder = copy_checkpoint(HEALTHY.name, tmp_path / "model")
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"max_length": 8, "strategy": "LongestFirst", "stride": 0}
    return folder


def test_an_ignored_warning_does_not_fail_a_strict_check_and_is_named(truncating):
    assert run("check", truncating, *HEADERS, "--strict").exit_code == 1
    result = run(
        "check", truncating, *HEADERS, "--strict", "--ignore", "tokenizer-truncates", "--json"
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["findings"]) == (0, [])
    assert report["notes"] == ["Warnings left out by --ignore: tokenizer-truncates."]


def test_errors_and_unknowns_cannot_be_ignored(truncating):
    report = repack.check(HEALTHY, tp=2, gpu="a100", depth="headers", ignore="group-split")
    assert report.verdict == "fail"
    (truncating / "tokenizer.json").unlink()
    report = repack.check(truncating, depth="headers", ignore=["tokenizer-missing"])
    assert report.verdict == "incomplete"


def test_a_mistyped_code_is_refused_with_the_nearest():
    result = run("check", HEALTHY, "--ignore", "slow-kernal")
    assert result.exit_code == 2
    assert "Did you mean slow-kernel" in result.stderr


def test_the_engines_own_spellings_are_taken():
    flags = ("--tensor-parallel-size", "2", "--enable-expert-parallel", "--dtype", "bf16")
    target = json.loads(run("check", HEALTHY, *HEADERS, *flags, "--json").stdout)["target"]
    assert (target["tp"], target["expert_parallel"], target["dtype"]) == (2, True, "bfloat16")


def test_a_typed_depth_sets_aside_the_gate_of_repack_toml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repack.toml").write_text("max-kl = 0.1")
    assert run("check", HEALTHY, *HEADERS).exit_code == 0
    assert "need --base" in run("check", HEALTHY).stderr


def test_a_bad_value_in_repack_toml_names_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repack.toml").write_text('strict = "maybe"')
    assert "repack.toml: strict" in run("check", HEALTHY).stderr


def test_a_page_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    result = run("fix", HEALTHY, tmp_path / "out", "--html", tmp_path / "no" / "page.html")
    assert (result.exit_code, [*tmp_path.iterdir()]) == (2, [])


def test_an_error_can_be_pasted_to_explain():
    result = run("explain", "safetensors_rust.SafetensorError: HeaderTooLarge", "--json")
    assert json.loads(result.stdout)["rules"][0]["code"] == "unreadable-file"


def test_a_folder_of_checkpoints_is_refused_with_their_names(truncating):
    assert f"inside it: {truncating.name}" in run("check", truncating.parent).stderr.replace(
        "\n", " "
    )


def test_fix_says_that_it_does_not_quantize(tmp_path):
    floats = repack.fix(HEALTHY, tmp_path / "floats", format="dense").out
    result = repack.fix(floats, tmp_path / "out", format="compressed-tensors")
    assert any("floats, and stay so" in note for note in result.to_dict()["notes"])


@pytest.mark.parametrize(("typed", "tokens"), [("512", 512), ("32k", 32_000), ("32K", 32_768)])
def test_a_context_may_be_given_in_thousands(typed, tokens):
    result = run("check", HEALTHY, *HEADERS, "--max-model-len", typed, "--json")
    assert json.loads(result.stdout)["target"]["max_model_len"] == tokens


def test_an_environments_folder_is_not_its_python(tmp_path):
    assert "bin/python" in run("check", HEALTHY, "--engine-python", tmp_path).stderr
