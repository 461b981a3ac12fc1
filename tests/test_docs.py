"""The commands and the Python shown in the docs run, with small models under the docs' names."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import nbformat
import pytest
from nbclient import NotebookClient

import repack
from repack import cli
from tests.support import geometries as real
from tests.support.command import run, run_json
from tests.support.editing import copy_checkpoint, edit_json
from tests.support.hub_models import HEALTHY
from tests.support.paths import CHECKPOINTS, ROOT
from tools.architectures.coverage import coverage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = ("repack", "tests", "tools", "benchmarks", "fixtures")
FOLDERS = {
    "my-model": "ct-w4a16-g128-sym",
    "model": "ct-w4a16-g128-sym",
    "original": "ct-w4a16-g128-asym",
    "old-gptq": "gptq-v2-w4-asym",
    "my-fp8": "fp8-static-tensor",
    "act-order": "gptq-v1-w4-desc-act",
}
LONE_CONFIGS = {
    "qwen2-7b-marlin24": real.plan(real.QWEN2_7B, real.packed(group=0, format="marlin-24")),
    "llama-3-8b": real.LLAMA_8B,
    "qwen2-7b-gptq-int8": real.plan(real.QWEN2_7B, real.gptq(bits=8), torch_dtype="float16"),
    "gemma-2-9b": real.GEMMA2_9B,
    "llama-3.1-8b-w8a16": real.plan(real.LLAMA_8B, real.packed(8, group=0)),
}
# These need a data set, a server or a GPU, or never end. Their options are still checked.
ONLY_PARSED = re.compile(r"wikitext|--endpoint|--device cuda|--engine-python|^repack serve")
STATUSES = {
    "--target tp=2,gpu=a100": 1,
    "SmolLM2-135M-Instruct --tp 3": 1,
    "marlin24 --engine": 1,
    "--quantization fp8": 1,
    "w8a16 --engine": 1,
    "vllm==0.5.1": 2,
}
"""A part of each command that does not exit 0, other than by the probe."""


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.strip() for line in lines if re.match(r"\s*(echo .*\| )?repack ", line)]


def expected_status(name, words, line):
    is_probed = name in ("check", "upload") and "--depth" not in words and Path(words[0]).is_dir()
    listed = (status for part, status in STATUSES.items() if part in line)
    return 1 if is_probed else next(listed, 0)  # the stand-ins have random weights


@pytest.fixture
def desk(tmp_path, monkeypatch, hub):
    for name, fixture in FOLDERS.items():
        copy_checkpoint(fixture, tmp_path / name)
    for name, config in LONE_CONFIGS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    text = (ROOT / "CHANGELOG.md").read_text()
    (tmp_path / "sample.txt").write_text(text)
    (tmp_path / "notes.jsonl").write_text(json.dumps({"text": text}))
    (tmp_path / "notes.yaml").write_text(blocks(ROOT / "docs" / "eval.md", "yaml")[0])
    hub.add_repo("HuggingFaceTB/SmolLM2-135M-Instruct", HEALTHY)
    hub.add_repo("org/model", HEALTHY).commit(HEALTHY, "refs/pr/4")
    hub.add_repo("org/model-w4a16", HEALTHY | {"README.md": b"---\nbase_model: org/model\n---\n"})
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(page, desk):
    for line in commands(page):
        echoed, _, command = line.rpartition("| ")
        name, *words = shlex.split(command, comments=True)[1:]
        words = [f"{word}.json" if word[2:] in LONE_CONFIGS else word for word in words]
        if ONLY_PARSED.search(command):
            cli.repack.get_command(click.Context(cli.repack), name).make_context(name, words)
        elif name == "eval":  # lm-eval reads its settings from the environment on import
            subprocess.run([sys.executable, "-m", "repack", name, *words], check=True)
        else:
            result = run(name, *words, input=echoed)
            assert result.exit_code == expected_status(name, words, line), (
                f"{line}\n{result.output}"
            )


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/hub.md"])
def test_the_python_raises_nothing(name, desk):
    (code,) = blocks(ROOT / name, "python")
    exec(f"import repack\n{code}", {})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "toml")], ids=lambda page: page.name
)
def test_a_repack_toml_is_taken_as_it_stands(page, desk):
    Path("repack.toml").write_text(*blocks(page, "toml"))
    report = run_json("check", "org/model-w4a16")
    assert [each["target"]["gpu"] for each in report["targets"]] == ["L4", "H100"]


@pytest.fixture
def follow_recipe(tmp_path):
    """Adds the docs' code to a copy of the package as one file, and gives that copy's command."""

    def run_copy(*words):
        command = [sys.executable, "-m", "repack", *words, "--json"]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)

    def follow(marker, path):
        (code,) = (b for b in blocks(ROOT / "docs/contributing.md", "python") if marker in b)
        shutil.copytree(ROOT / "repack", tmp_path / "repack")
        (tmp_path / "repack" / path).write_text(code)
        return run_copy

    return follow


def test_the_recipe_for_a_rule_needs_no_other_file(follow_recipe, tmp_path):
    run_copy = follow_recipe("@config_rule", "validate/rules/cache.py")
    (tmp_path / "config.json").write_text(json.dumps(real.LLAMA_8B | {"use_cache": False}))
    findings = run_copy("check", "config.json")["findings"]
    assert [finding["code"] for finding in findings] == ["cache-off"]


def test_the_recipe_for_a_method_needs_no_other_file(follow_recipe, tmp_path):
    run_copy = follow_recipe("(Method)", "formats/methods/fbgemm.py")
    source = copy_checkpoint("ct-fp8-dynamic-channel", tmp_path / "source")
    with edit_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fbgemm_fp8"}

    findings = run_copy("check", "source", "--depth", "weights")["findings"]
    assert {finding["code"] for finding in findings} <= {"unknown-kernel", "unsupported-format"}
    run_copy("fix", "source", "out", "--format", "compressed-tensors")
    assert not repack.diff(CHECKPOINTS / "ct-fp8-dynamic-channel", tmp_path / "out").differences


def test_the_page_of_covered_architectures_is_up_to_date():
    assert (ROOT / "docs/coverage.md").read_text() == f"{coverage()}\n", "run `make docs`"


def test_the_notebook_runs_and_shows_html():
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("text/html" in output.get("data", {}) for output in outputs) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_scripts_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"`(?!build/)((?:[a-z_]+/)+(?:\w+\.py)?)`", text)
    paths += [name.replace(".", "/") for name in re.findall(r"python -m ((?:\w+\.)+\w+)", text)]
    known = [p.as_posix() for top in SOURCES for p in (ROOT / top, *(ROOT / top).rglob("*"))]
    for path in paths:
        assert any(each.endswith((f"/{path.rstrip('/')}", f"/{path}.py")) for each in known), path


def test_every_option_is_in_the_manual():
    manual, context = "".join(page.read_text() for page in PAGES), click.Context(cli.repack)
    commands = (cli.repack.get_command(context, name) for name in cli.repack.list_commands(context))
    options = {p.opts[0] for each in commands for p in each.params if isinstance(p, click.Option)}
    assert [option for option in options if not re.search(rf"{option}(?![\w-])", manual)] == []
