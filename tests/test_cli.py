import json
import subprocess
import sys

import click
import pytest

from repack import cli
from tests.support.command import run
from tests.support.editing import copy_checkpoint, drop_all, edit_quantization, edit_tensors
from tests.support.paths import CHECKPOINTS

HEALTHY = CHECKPOINTS / "ct-w4a16-g128-sym"
TP2 = ("--tp", "2", "--gpu", "a100")


def test_a_pass_exits_0_and_ends_with_the_serve_line():
    result = run("check", HEALTHY, "--depth", "weights")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1].strip() == f"vllm serve {HEALTHY}"


def test_the_json_report_has_the_fixed_fields():
    result = run("check", HEALTHY, *TP2, "--depth", "weights", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["schema"], report["verdict"]) == (1, 1, "fail")
    assert report["stages"] == {"headers": "ran", "weights": "ran", "probe": "not requested"}
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"], finding["blame"]) == (
        "group-split",
        "error",
        "target",
    )
    assert finding["modules"] == ["model.layers.0.mlp.down_proj"]


def test_the_offered_command_cures_the_finding(tmp_path, monkeypatch):
    copy_checkpoint(HEALTHY.name, tmp_path / "it's a $model")
    monkeypatch.chdir(tmp_path)
    lines = run("check", "it's a $model/", *TP2, "--depth", "headers").stdout.splitlines()
    (command,) = [line for line in lines if line.startswith("    repack fix")]
    subprocess.run(f"{sys.executable} -m {command}", shell=True, check=True, capture_output=True)
    assert run("check", "it's a $model-tp2", *TP2, "--depth", "weights").exit_code == 0


def test_a_method_that_is_not_modelled_is_incomplete_and_cannot_be_fixed(tmp_path):
    source = copy_checkpoint(HEALTHY.name, tmp_path / "source")
    with edit_quantization(source) as labels:
        labels["quant_method"] = "torchao"
    checked, fixed = run("check", source), run("fix", source, tmp_path / "out", "--json")
    assert (checked.exit_code, fixed.exit_code) == (2, 1)
    assert "INCOMPLETE" in checked.stdout
    assert "torchao" in json.loads(fixed.stdout)["refused"]


def test_strict_fails_on_a_warning(tmp_path):
    source = copy_checkpoint("gptq-v1-w4-g128", tmp_path / "source")
    drop_all(source, ".g_idx")
    assert run("check", source, "--depth", "headers").exit_code == 0
    assert run("check", source, "--depth", "headers", "--strict").exit_code == 1


def test_stored_findings_come_before_the_probe_and_only_once():
    result = run("check", HEALTHY, *TP2, "--tokens", "64")
    assert result.stdout.count("group-split") == 1
    assert result.output.index("group-split") < result.output.index(result.stderr.strip()[:20])
    assert "perplexity" in result.stdout.lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "no-such-folder"], "no such file or folder"),
        (["check", HEALTHY, "--gpu", "a101"], "A100"),
        (["check", HEALTHY, "--tp", "0"], "--tp must be"),
        (["check", HEALTHY, "--depth", "headers", "--tokens", "500"], "need --depth probe"),
        (["check", HEALTHY, "--depth", "headers", "--html", "/no/such/page.html"], "page.html"),
        (["fix", HEALTHY, "out", "--tp", "2;4"], "2,4,8"),
        (["fix", HEALTHY, "out", "--max-shard-size", "big"], "5GB"),
        (["fix", HEALTHY / "config.json", "out"], "--dry-run"),
        (["diff", HEALTHY, HEALTHY / "config.json"], "has no weights"),
        (["explain", "group-spilt"], "group-split"),
    ],
)
def test_bad_usage_exits_2_with_a_message(arguments, message, hub):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


def test_diff_exits_as_the_usual_diff_does():
    assert run("diff", HEALTHY, HEALTHY).exit_code == 0
    assert run("diff", HEALTHY, CHECKPOINTS / "ct-w4a16-g128-asym").exit_code == 1


def test_inspect_tells_what_runs_what_is_fixable_and_what_is_not():
    def statuses(name):
        result = run("inspect", CHECKPOINTS / name, "--gpu", "a100,v100", "--tp", "1,2", "--json")
        return [(cell["status"], cell["lossy"]) for cell in json.loads(result.stdout)["targets"]]

    assert statuses(HEALTHY.name) == [("runs", False), ("fixable", False), *[("no", False)] * 2]
    assert statuses("gptq-v1-w4-desc-act")[0] == ("fixable", True)
    assert statuses("ct-w4a16-moe")[0] == ("runs", False)


def test_explain_matches_a_log():
    log = "Total number of attention heads (9) must be divisible by tensor parallel size (2)."
    assert "head-split" in run("explain", "-", input=log).stdout
    assert run("explain", "-", input=b"\xff all is well").exit_code == 1


@pytest.mark.parametrize("name", cli.repack.list_commands(click.Context(cli.repack)))
def test_each_help_has_an_example(name):
    assert f" repack {name} " in run(name, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("command", [["check", "--depth", "weights", *TP2], ["inspect"]])
def test_piped_output_is_plain_and_fits_80_columns(command, monkeypatch):
    monkeypatch.chdir(CHECKPOINTS)
    monkeypatch.setenv("COLUMNS", "80")
    text = run(command[0], "ct-nvfp4", *command[1:]).stdout
    assert "\x1b" not in text
    assert max(len(line) for line in text.splitlines() if " repack fix " not in line) <= 80


def test_no_color_is_obeyed(monkeypatch):
    arguments = ("check", HEALTHY, "--depth", "headers")
    assert "\x1b[" in run(*arguments, color=True).stdout
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in run(*arguments, color=True).stdout


def test_a_hostile_name_cannot_drive_the_terminal(tmp_path):
    source = copy_checkpoint(HEALTHY.name, tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["\x1b]0;owned\x07\nPASS"] = tensors["model.norm.weight"]
    text = run("check", source, "--depth", "headers").stdout
    assert r"\x1b]0;owned\x07\nPASS" in text


def test_headers_import_no_numpy():
    script = (
        "import sys, repack\n"
        "repack.check(sys.argv[1], depth='headers').to_json()\n"
        "print('numpy' in sys.modules)"
    )
    command = [sys.executable, "-c", script, HEALTHY]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"


def test_only_the_probe_imports_torch(tmp_path):
    script = (
        "import sys, repack\n"
        "source, out = sys.argv[1:]\n"
        "repack.check(source, tp=2, depth='weights').to_html()\n"
        "repack.inspect(source), repack.fix(source, out, tp=2), repack.diff(source, out)\n"
        "print(sorted(sys.modules.keys() & {'torch', 'transformers', 'huggingface_hub'}))"
    )
    command = [sys.executable, "-c", script, HEALTHY, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
