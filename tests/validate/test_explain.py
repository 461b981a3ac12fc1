import pytest

from repack.validate.explain import match_log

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
