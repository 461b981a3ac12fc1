"""`repack eval` against lm-eval's own `hf` model, on local tasks."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import repack
from repack.errors import UsageError
from repack.runtime.evaluation import evaluate
from repack.validate.probe.text import read_passage
from tests.support.networks import TEXT, save_network
from tests.support.paths import CHECKPOINTS

SENTENCES = read_passage("english").split(". ")[:12]
TASKS = {
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "byte_perplexity"}],
    },
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{text[:20]}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"text": text, "choices": ["a", "b", text[:9], text[-5:]], "answer": number % 4}
        for number, text in enumerate(SENTENCES)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def test_every_metric_matches_the_hf_model(tasks, tmp_path, capfd):
    save_network(tmp_path, "llama", **TEXT)
    capfd.readouterr()
    ours = evaluate(repack.load(tmp_path), list(TASKS), include_path=tasks, device="cpu")["results"]
    printed = capfd.readouterr()
    manager = TaskManager(include_path=tasks, include_defaults=False)
    theirs = simple_evaluate(
        "hf", {"pretrained": str(tmp_path)}, list(TASKS), device="cpu", task_manager=manager
    )["results"]
    for task in TASKS:
        expected = {key: value for key, value in theirs[task].items() if not isinstance(value, str)}
        assert {key: ours[task][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert ours["writing"]["chrf,none"] > 0
    assert printed.out == ""


def test_a_format_that_transformers_cannot_load(tasks):
    model = repack.load(CHECKPOINTS / "ct-marlin24-w4-g128")
    results = evaluate(model, [str(tasks / "prose.yaml")], limit=3, device="cpu")
    assert results["results"]["prose"]["bits_per_byte,none"] == pytest.approx(8, rel=0.05)
    assert results["n-samples"]["prose"]["effective"] == 3


def test_recovery_is_the_share_of_the_bases_score_that_is_kept(tasks):
    model, base = CHECKPOINTS / "ct-nvfp4", CHECKPOINTS / "ct-w8a16-channel"
    options = {"tasks": "prose,choice", "include_path": tasks, "device": "cpu"}
    result, alone = repack.evaluate(model, base=base, **options), repack.evaluate(base, **options)
    ours, theirs, cost = result.results, alone.results, "byte_perplexity,none"
    assert result.to_dict()["base"] == {"source": str(base), "results": theirs}
    assert result.recovery["prose"][cost] == theirs["prose"][cost] / ours["prose"][cost] != 1
    kept = ours["choice"]["acc,none"] / theirs["choice"]["acc,none"]
    assert result.recovery["choice"]["acc,none"] == kept
    assert f"{kept:.1%}" in result.to_markdown()


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "names no task"),
        (["absent.yaml"], {}, "no such file"),
        (["prose"], {"include_path": "absent"}, "no such folder"),
        (["prose"], {"limit": 0}, "--limit"),
    ],
)
def test_bad_options_are_named(names, options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(repack.load(CHECKPOINTS / "ct-nvfp4"), names, **options)
