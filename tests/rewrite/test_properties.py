"""For any geometry, scheme and TP size: a passing, equal checkpoint, or a clear refusal."""

import os
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import repack
from repack.formats.spec import Encoding
from tests.support.files import config_of, fingerprint
from tests.support.synthetic import FP8_TOKENS, SCHEMES, integer, llama, write_checkpoint

EXAMPLES = int(os.environ.get("REPACK_TEST_EXAMPLES", "80"))
LEAST_REWRITTEN = 0.1  # most draws ask for a format or a size that cannot be had
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
ODD_SCHEMES = [
    ("gptq", Encoding("gptq", integer(3, 64))),
    ("gptq", Encoding("gptq", integer(2, 32, symmetric=False))),
    ("gptq", Encoding("gptq", integer(8, 0))),
    ("gptq", Encoding("gptq", integer(8, 64, act_order=True, symmetric=False))),
    ("compressed-tensors", Encoding("pack-quantized", integer(4, 64, act_order=True))),
    ("compressed-tensors", Encoding("pack-quantized", integer(3, 128, symmetric=False))),
    ("compressed-tensors", Encoding("pack-quantized", integer(4, 0, symmetric=False))),
    ("compressed-tensors", Encoding("pack-quantized", integer(6, 256))),
    ("compressed-tensors", Encoding("int-quantized", integer(), FP8_TOKENS)),
]


@st.composite
def configs(draw):
    model_type = draw(st.sampled_from(sorted(FAMILIES)))
    kv_heads, group = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 7]))
    width = 32 * draw(st.integers(2, 24))
    config = llama(
        model_type=model_type,
        architectures=[FAMILIES[model_type]],
        hidden_size=draw(st.sampled_from([128, 192, 256, 384])),
        head_dim=draw(st.sampled_from([32, 64, 96, 128])),
        num_attention_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        intermediate_size=width,
        tie_word_embeddings=draw(st.booleans()) or model_type == "gemma2",
        pad_token_id=0,
        torch_dtype=draw(st.sampled_from(["bfloat16", "bfloat16", "float16", "float32", None])),
    )
    if model_type == "llama":
        config |= {"attention_bias": draw(st.booleans()), "mlp_bias": draw(st.booleans())}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": width}
    experts["shared_expert_intermediate_size"] = 32 * draw(st.integers(2, 24))
    return config | (experts if model_type.endswith("moe") else {})


def layer_output(folder):
    """Attention and a gated MLP in NumPy, as a check on the proof that shares nothing with it."""
    model, config = repack.load(folder), config_of(folder)
    x = np.random.default_rng(0).normal(size=(5, config["hidden_size"]))

    def apply(name, inputs):
        bias = model.tensors.get(f"model.layers.0.{name}.bias")
        outputs = inputs @ model.dequantize(f"model.layers.0.{name}").T.astype(float)
        return outputs + (0 if bias is None else bias.array().astype(float))

    heads, kv_heads, size = (
        config[k] for k in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    is_fused = config["model_type"] == "phi3"
    qkv = np.hstack(
        [apply(f"self_attn.{name}_proj", x) for name in (["qkv"] if is_fused else "qkv")]
    )
    q, k, v = np.split(qkv.reshape(5, -1, size), [heads, heads + kv_heads], axis=1)
    k, v = (part.repeat(heads // kv_heads, axis=1) for part in (k, v))
    attended = np.einsum("ihd,jhd,jhe->ihe", q, k, v).reshape(5, -1)
    mlp = "mlp.experts.1" if "num_experts" in config else "mlp"
    names = ["gate_up"] if is_fused else ["gate", "up"]
    gate, up = np.split(np.hstack([apply(f"{mlp}.{name}_proj", x) for name in names]), 2, axis=1)
    return np.hstack(
        [apply("self_attn.o_proj", attended), apply(f"{mlp}.down_proj", np.cos(gate) * up)]
    )


def test_fix_passes_and_is_equal_or_refuses():
    outcomes = []
    fix_anything(outcomes)
    assert outcomes.count("rewritten") >= LEAST_REWRITTEN * len(outcomes)


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(
    configs(),
    st.sampled_from([*sorted(SCHEMES), *ODD_SCHEMES]),
    st.sampled_from([1, 2, 3, 4, 8, "2,4,8", "2,3"]),
    st.sampled_from(["a100", "h100", "t4", "b200", None]),
    st.sampled_from([None, "compressed-tensors", "dense", None, None, "gptq", "awq", None]),
    st.sampled_from(["vllm", "vllm", "vllm==0.21.0", "vllm==0.5.4"]),
    st.booleans(),
    st.booleans(),
)
def fix_anything(outcomes, config, scheme, tp, gpu, format, engine, expert_parallel, allow_lossy):
    with tempfile.TemporaryDirectory() as scratch:
        source, out, again = (Path(scratch, name) for name in ("source", "out", "again"))
        write_checkpoint(source, config, scheme)
        target = {"gpu": gpu, "engine": engine}
        target["expert_parallel"] = expert_parallel and "num_experts" in config
        options = target | {"tp": tp, "format": format, "allow_lossy": allow_lossy}
        try:
            result = repack.fix(source, out, **options)
        except repack.FixRefusedError as refusal:
            assert str(refusal)
            assert not str(refusal).startswith(("The proof failed", "The rewritten"))
            assert list(Path(scratch).iterdir()) == [source]
            outcomes.append("refused")
            return
        outcomes.append("rewritten" if result.steps else "copied")
        for size in str(tp).split(","):
            report = repack.check(out, tp=int(size), depth="weights", **target)
            doubts = {finding.code for finding in report.findings if finding.verdict != "pass"}
            assert report.verdict == ("incomplete" if doubts else "pass")
            assert doubts <= {"unknown-release", "unknown-kernel"}
        before, after = layer_output(source), layer_output(out)
        tolerance = 1e-12 if result.exact else 0.03
        assert np.linalg.norm(after - before) <= tolerance * np.linalg.norm(before)
        assert repack.fix(out, again, **options).steps == []
        assert fingerprint(again) == fingerprint(out)
