"""Several targets at once, and repack.toml."""

import shlex

import pytest

import repack
from repack.errors import UsageError
from repack.report.document import split_remedy
from repack.validate.scan import run as scanning
from tests.support.command import run, run_json
from tests.support.editing import copy_checkpoint, edit_tensors
from tests.support.geometries import QWEN2_72B, QWEN3_30B, check_plan, gptq, packed, plan
from tests.support.paths import CHECKPOINTS

HEALTHY = CHECKPOINTS / "ct-w4a16-g128-sym"
FLEET = ("--target", "gpu=l4", "--target", "tp=2,gpu=a100", "--target", "tp=2,gpu=h100")


def checked(*arguments):
    return run_json("check", *arguments, "--depth", "weights")


def test_the_worst_verdict_counts_and_each_target_keeps_its_own():
    report = checked(HEALTHY, *FLEET)
    assert report["verdict"] == "fail"
    assert [each["verdict"] for each in report["targets"]] == ["pass", "fail", "fail"]
    assert [each["serve"] is None for each in report["targets"]] == [False, True, True]
    assert [finding["code"] for finding in report["findings"]] == ["group-split"]


def test_one_cause_is_one_finding_though_its_numbers_differ(tmp_path):
    fleet = ["tp=2", "tp=4", {"tp": 8}]
    [finding] = check_plan(tmp_path, plan(QWEN2_72B, gptq()), gpu="a100", target=fleet).findings
    assert finding.message.startswith("On TP 2: ")
    assert finding.message.endswith("Likewise on TP 4; TP 8.")


def test_the_one_offered_fix_serves_every_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_checkpoint(HEALTHY.name, tmp_path / "model")
    report = repack.check("model", depth="headers", target=FLEET[1::2])
    [command] = {split_remedy(finding)[1] for finding in report.findings}
    assert run(*shlex.split(command)[1:]).exit_code == 0
    assert checked("model-tp2", *FLEET)["verdict"] == "pass"


def test_the_values_are_scanned_once_and_count_on_every_target(tmp_path, monkeypatch):
    folder = copy_checkpoint(HEALTHY.name, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale"][0, 0] = float("nan")
    scans, scan = [], scanning.scan_weights
    monkeypatch.setattr(scanning, "scan_weights", lambda *a, **k: scans.append(a) or scan(*a, **k))
    report = checked(folder, "--target", "gpu=l4", "--target", "gpu=h100")
    assert len(scans) == len(report["findings"]) == 1
    assert [each["codes"] for each in report["targets"]] == [["non-finite-scale"]] * 2


def test_a_flag_is_offered_before_a_rewrite(tmp_path):
    report = check_plan(tmp_path, plan(QWEN3_30B, packed()), tp=4, gpu="h100")
    assert report.findings[0].remedy.startswith("With --expert-parallel it needs no rewriting.")


@pytest.mark.parametrize("target", ["tp=two", "gpus=a100", "tp=0", "gpu=a1000x", "", {"tp": [2]}])
def test_a_bad_target_is_a_usage_error(target):
    with pytest.raises(UsageError):
        repack.check(HEALTHY, depth="headers", target=[target])


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repack.toml").write_text(
        'gpu = "a100"\ndepth = "headers"\ninclude = ["*.md"]\n'
        '[[target]]\ntp = 2\n[[target]]\ngpu = "l4"\ncuda_toolkit = true\n'
    )
    return tmp_path


def targets_of(*arguments):
    report = run_json("check", HEALTHY, *arguments)
    return [(each["target"]["tp"], each["target"]["gpu"]) for each in report["targets"]]


def test_repack_toml_gives_the_defaults_and_the_command_line_wins(team):
    assert targets_of() == [(2, "A100"), (1, "L4")]
    assert targets_of("--tp", "1") == targets_of("--target", "tp=1") == [(1, "A100")]
    assert run("fix", HEALTHY, "out").exit_code == run("check", "out").exit_code == 0


@pytest.mark.parametrize("text", ["gpu = ", 'gpus = "a100"', "public = true", 'tp = "many"'])
def test_a_bad_repack_toml_exits_2(text, team):
    (team / "repack.toml").write_text(text)
    assert run("check", HEALTHY).exit_code == 2


def test_a_checkpoint_cannot_bring_its_own_defaults(team):
    (team / "config.json").write_text("{}")
    assert targets_of("--depth", "headers") == [(1, None)]


def test_fix_names_the_flag_and_warns_of_adapters(tmp_path):
    check_plan(tmp_path, plan(QWEN3_30B, packed()))
    result = repack.fix(tmp_path / "config.json", tmp_path / "out", tp=8, gpu="h100", dry_run=True)
    notes = " ".join(result.to_dict()["notes"])
    assert "With --expert-parallel" in notes
    assert "moe_intermediate_size, so LoRA adapters" in notes
