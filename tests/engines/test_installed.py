"""`--engine-python`, with a scripted oracle, and with real vLLM if it is here."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner

import repack
from repack import cli
from tests.support.geometries import LLAMA_8B, gptq, plan
from tests.support.paths import CHECKPOINTS, ROOT

HEALTHY = CHECKPOINTS / "ct-w4a16-g128-sym"
REAL_VLLM = ROOT / ".venv-vllm" / "bin" / "python"
SCRIPT = """\
#!{python}
import json, os, pathlib, sys
if sys.argv[1] == "-c":
    sys.exit(print(json.dumps({versions!r})))
for request in map(json.loads, sys.stdin):
    folder, chip = pathlib.Path(request["path"]), sys.argv[3]
    config = json.loads((folder / "config.json").read_text())
    is_quantized = "quantization_config" in config
    with open({log!r}, "a") as log:
        sizes = {{path.name: path.stat().st_blocks * 512 for path in folder.iterdir()}}
        print(json.dumps([config, sizes, os.environ.get("HF_TOKEN")]), file=log)
    print(json.dumps({answer}), flush=True)
"""


@pytest.fixture
def engine(tmp_path):
    """Makes an interpreter whose oracle gives `answer`, a Python expression."""

    def make(answer="{}", versions=None):
        path, versions = tmp_path / "python", {"vllm": "0.99.0"} if versions is None else versions
        log = str(tmp_path / "asked")
        path.write_text(
            SCRIPT.format(python=sys.executable, answer=answer, versions=versions, log=log)
        )
        path.chmod(0o755)
        return path

    return make


def check(source, python, **target):
    report = repack.check(source, depth="headers", engine_python=python, **{"gpu": "h100"} | target)
    return report.verdict, [each.code for each in report.findings if each.verdict != "pass"]


def test_the_installed_release_becomes_the_targets_and_settles_it(engine):
    report = repack.check(HEALTHY, depth="headers", engine_python=engine())
    assert (report.verdict, report.to_dict()["target"]["release"]) == ("pass", "0.99.0")


def test_a_refusal_counts_only_if_the_unquantized_control_is_built(engine):
    refuses = engine('{"error": "ValueError: no"} if is_quantized else {}')
    assert check(HEALTHY, refuses) == ("fail", ["engine-verdict"])
    verdict, codes = check(HEALTHY, engine('{"error": "ValueError: no"}'))
    assert (verdict, "engine-not-asked" in codes) == ("incomplete", True)


@pytest.mark.parametrize(
    "answer", ['{"error": "Mock", "fell_short": True}', "os._exit(9)", "'not an answer'"]
)
def test_an_oracle_that_fails_is_no_refusal(engine, answer):
    verdict, codes = check(HEALTHY, engine(answer, {"vllm": "0.36.0"}))
    assert (verdict, codes) == ("incomplete", ["engine-not-asked"])


def test_what_it_loads_wrongly_in_silence_fails(engine):
    assert check(HEALTHY, engine('{"unloaded": ["lm_head.weight"]}')) == (
        "fail",
        ["engine-verdict"],
    )


def test_it_overrules_a_predicted_refusal_but_no_silent_fault(engine):
    assert check(CHECKPOINTS / "gptq-v1-w4-desc-act", engine()) == ("pass", [])
    moe = CHECKPOINTS / "ct-w4a16-moe"
    assert check(moe, engine(), tp=2, gpu="a100") == ("fail", ["kernel-fault"])


def test_with_no_gpu_one_that_runs_it_is_enough(engine):
    python = engine('{"error": "ValueError: no"} if is_quantized and chip == "sm_90" else {}')
    assert check(HEALTHY, python, gpu=None) == ("pass", [])


def test_it_gets_no_values_no_code_and_no_token(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    check(HEALTHY, engine())
    config = plan(LLAMA_8B, gptq(), auto_map={"AutoModel": "/elsewhere--code.Model"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path / "config.json", engine())
    (_, sizes, token), (config, *_) = map(json.loads, (tmp_path / "asked").read_text().splitlines())
    assert sizes["model.safetensors"] < (HEALTHY / "model.safetensors").stat().st_size / 10
    assert (token, "auto_map" in config) == (None, False)


def test_fix_is_confirmed_by_it_or_writes_nothing(engine, tmp_path):
    options = {"tp": 2, "gpu": "h100"}
    result = repack.fix(HEALTHY, tmp_path / "out", engine_python=engine(), **options)
    assert result.to_dict()["confirmed"]
    refuses = engine('{"error": "KeyError: w"} if any(folder.glob("*.safetensors")) else {}')
    with pytest.raises(repack.FixRefusedError, match="KeyError: w"):
        repack.fix(HEALTHY, tmp_path / "refused", engine_python=refuses, **options)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("versions", "named", "words"),
    [
        ({}, None, "neither vLLM nor SGLang"),
        ({"vllm": "0.26.0"}, "vllm==0.25.1", "disagrees"),
        ({"vllm": "0.26.0"}, "sglang", "disagrees"),
    ],
)
def test_bad_interpreters_are_named(engine, versions, named, words):
    with pytest.raises(repack.UsageError, match=words):
        repack.check(HEALTHY, engine_python=engine(versions=versions), engine=named)
    with pytest.raises(repack.UsageError, match="No such file"):
        repack.check(HEALTHY, engine_python="/no/such/python")


@pytest.mark.parametrize("text", ['engine-python = "x"', '[[target]]\nengine_python = "x"'])
def test_a_folders_defaults_cannot_name_a_program(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repack.toml").write_text(text)
    result = CliRunner().invoke(cli.repack, ["check", str(HEALTHY)])
    assert result.exit_code == 2
    assert "engine-python" in result.output


def test_the_child_reaches_neither_the_network_nor_another_model(tmp_path):
    program = f"""
        import socket
        from repack.engines.oracle.stand_ins import confine_to, is_stand_in_error, isolate
        isolate()
        confine_to({str(tmp_path)!r})
        def connect():
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname())
        for attempt in (connect, lambda: open({str(tmp_path.parent / "config.json")!r}, "w")):
            try:
                attempt()
            except OSError as error:
                print(is_stand_in_error(error))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, cwd=ROOT).split() == ["True", "True"]


def test_a_parameter_meant_for_the_gpu_is_not_taken_for_an_empty_one():
    import torch

    from repack.engines.oracle.tensors import Redirect

    def _init_parameters(module):  # the name that both engines give it
        return [name for name, each in module.named_parameters() if each.device.type == "meta"]

    with Redirect("meta"):
        layer = torch.nn.Linear(4, 4, device="cuda")
        layer.weight.weight_loader = print
        assert _init_parameters(layer) == ["bias"]


@pytest.mark.skipif(not os.access(REAL_VLLM, os.X_OK), reason="`make conformance` installs vLLM")
def test_real_vllm_judges_an_architecture_that_repack_does_not_know(tmp_path):
    from tests.support.families import save_with_transformers

    sizes = dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "d_model"), 128)
    sizes |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
    sizes |= dict.fromkeys(("encoder_layers", "decoder_layers"), 1)
    save_with_transformers(tmp_path, {"architectures": ["WhisperForConditionalGeneration"]} | sizes)
    assert repack.check(tmp_path, depth="headers").verdict == "incomplete"
    assert check(tmp_path, REAL_VLLM, tp=2)[1] == ["tokenizer-missing"]
