"""Memory, held to the caches that real vLLM planned and to whole vLLM on an H100."""

import json
import shlex

import pytest

import repack
from repack.engines.memory.budget import plan_memory
from repack.engines.target import parse_target
from repack.errors import FixRefusedError
from tests.support.geometries import LLAMA_8B, QWEN2_72B, check_plan, gptq, plan
from tests.support.recorded_verdicts import FIXTURES, read_verdicts
from tools.engines.checkpoints import read_config

CACHES = read_verdicts(FIXTURES / "vllm/caches.jsonl.gz")
RUNS = list(map(json.loads, (FIXTURES / "vllm/capacity.jsonl").read_text().splitlines()))
LONG_LLAMA = plan(LLAMA_8B, num_hidden_layers=32, max_position_embeddings=131072)
MUST_BE_KNOWN = """
    llama mistral3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe gemma3 gemma4 nemotron_h gpt_oss llama4
    deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe glm4_moe_lite glm_moe_dsa kimi_linear minimax_m2
    laguna
""".split()  # noqa: SIM905


def memory_of(config, options):
    names = {"tensor_parallel_size": "tp"}
    wanted = ("tp", "max_model_len", "kv_cache_dtype", "gpu_memory_utilization")
    options = {names.get(key, key): value for key, value in options.items()}
    target = parse_target(gpu="h100", **{key: options[key] for key in wanted if key in options})
    return plan_memory(read_config(config), target, "bfloat16")


def test_weights_caches_and_lengths_are_vllms_for_every_recorded_architecture():
    known = set()
    for row in CACHES:
        memory, name = memory_of(row["config"], row["options"]), row["config"]["model_type"]
        if memory and memory.pool:
            length = row["max_model_len"]
            assert (memory.target.max_model_len or memory.default_length) == length, name
            assert memory.weight_bytes == pytest.approx(row["weight_bytes"], rel=0.02), name
            request = memory.pool.request_bytes(length, memory.batch.tokens)
            assert request == pytest.approx(row["request_bytes"], rel=0.02), (name, row["options"])
            known.add(name)
    assert known >= set(MUST_BE_KNOWN)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["model"])
def test_the_token_capacity_is_that_of_whole_vllm(run):
    memory = memory_of(run["config"], run["options"])
    assert memory.requests * memory.context == pytest.approx(run["tokens"], rel=0.05)


def test_the_serve_line_carries_the_longest_context_that_fits(tmp_path):
    report = check_plan(tmp_path, LONG_LLAMA, gpu="l4").to_dict()
    memory = report["memory"]
    assert (memory["weight_bytes"], memory["kv_bytes_per_token"]) == (16_060_522_496, 131_072)
    assert shlex.split(report["serve"])[-2:] == ["--max-model-len", str(memory["max_model_len"])]
    longest = memory["max_model_len"]
    assert check_plan(tmp_path, LONG_LLAMA, gpu="l4", max_model_len=longest).verdict == "pass"
    assert "--max-model-len" not in check_plan(tmp_path, LONG_LLAMA, gpu="h100").to_dict()["serve"]


def test_a_context_that_cannot_fit_fails_and_says_what_would(tmp_path):
    [error] = check_plan(tmp_path, LONG_LLAMA, gpu="l4", max_model_len=60_000).findings
    assert (error.code, error.severity) == ("out-of-memory", "error")
    assert all(way in error.message for way in ("tokens fit", "fp8", "TP 2"))
    halved = check_plan(tmp_path, LONG_LLAMA, gpu="l4", max_model_len=60_000, kv_cache_dtype="fp8")
    assert halved.verdict == "pass"


def test_weights_that_cannot_fit_fail_only_on_a_named_card_and_stop_fix(tmp_path):
    config = plan(QWEN2_72B, gptq(), num_hidden_layers=80)
    assert check_plan(tmp_path, config, gpu="sm_89").to_dict()["memory"] is None
    assert [f.code for f in check_plan(tmp_path, config, gpu="l4").findings] == ["out-of-memory"]
    with pytest.raises(FixRefusedError, match="out-of-memory"):
        repack.fix(
            tmp_path / "config.json", tmp_path / "out", gpu="l40s", format="dense", dry_run=True
        )


def test_a_context_beyond_the_configs_is_refused_on_any_gpu(tmp_path):
    [error] = check_plan(tmp_path, LONG_LLAMA, max_model_len=131_073).findings
    assert error.code == "flag-conflict"


def test_a_hybrid_with_few_blocks_is_served_with_fewer_sequences(tmp_path):
    config = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    config |= {"num_experts": 192, "max_position_embeddings": 4096}
    assert "--max-num-seqs" in check_plan(tmp_path, config, gpu="h100").to_dict()["serve"]
