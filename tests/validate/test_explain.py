import json

import pytest

from repack.validate import symptoms
from repack.validate.catalog import all_rules
from repack.validate.explain import match_log
from tests.support.command import run
from tools.engines.log_lines import RECORDED

TRACEBACK = """\
\x1b[1;36m(VllmWorker rank=1 pid=7)\x1b[0;0m ERROR Traceback (most recent call last):
\x1b[1;36m(VllmWorker rank=1 pid=7)\x1b[0;0m ERROR   File "vllm/linear.py", line 1, in __init__
\x1b[1;36m(VllmWorker rank=1 pid=7)\x1b[0;0m ERROR {}
RuntimeError: Engine core initialization failed.
"""


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (
            "Weight input_size_per_partition = 7392 is not divisible by min_thread_k = 128.",
            "kernel-shape",
        ),
        ("AssertionError: 49216 is not divisible by 3", "width-split"),
        ("    assert group_size >= 32", "group-split"),
        ("KeyError: 'layers.0.mlp.gate.qweight'", "unquantizable-module"),
        ("Parameter lm_head.weight_packed not found in params_dict", "unquantizable-module"),
        ("KeyError: 'layers.3.mlp.experts.w2_weight'", "float-module-targeted"),
        (
            "NotImplementedError: Sparse24 models are no longer supported by vLLM",
            "sparsity-refused",
        ),
    ],
)
def test_the_best_rule_comes_first(line, code):
    assert match_log(TRACEBACK.format(line))[0].code == code


def test_a_log_without_a_known_symptom_matches_nothing():
    assert match_log(TRACEBACK.format("OSError: [Errno 98] Address already in use")) == []


def test_the_failure_is_found_at_the_end_of_a_long_log():
    noise = "".join(f"INFO request {number} took {'9' * 200} ms\n" for number in range(20_000))
    assert match_log(noise + "Unsupported max_frags_z: 0")[0].code == "flashinfer-head-size"


def test_every_ranked_cause_is_a_rule():
    codes = " ".join([*symptoms._BY_TENSOR.values(), *symptoms._BY_ERROR.values()]).split()
    assert set(codes) <= {rule.code for rule in all_rules()}


def test_the_command_reads_a_file_and_puts_the_error_before_a_warning(tmp_path):
    log = tmp_path / "vllm.log"
    log.write_bytes(
        b"WARNING Your GPU does not have native support for FP8 computation \xff\n"
        b"ValueError: Cannot find the config file for awq\n"
    )
    rules = json.loads(run("explain", log, "--json").stdout)["rules"]
    assert [rule["code"] for rule in rules] == ["flag-conflict", "slow-kernel"]
    assert run("explain", tmp_path).exit_code == 2


def test_what_engines_print_for_damaged_checkpoints_leads_to_what_check_finds():
    lines = json.loads(RECORDED.read_text())
    ranked = [[rule.code in line["codes"] for rule in match_log(line["log"])] for line in lines]
    assert sum(any(rights[:1]) for rights in ranked) >= 0.8 * len(lines)
    assert sum(any(rights[:3]) for rights in ranked) >= 0.9 * len(lines)
