"""For any geometry, scheme and TP size: a passing, equal checkpoint, or a clear refusal."""

import os
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import repack
from tests.support.files import config_of, fingerprint
from tests.support.synthetic import SCHEMES, llama, write_checkpoint

EXAMPLES = int(os.environ.get("REPACK_TEST_EXAMPLES", "80"))
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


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
        tie_word_embeddings=draw(st.booleans()),
    )
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": width}
    return config | (experts if model_type == "qwen3_moe" else {})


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


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(
    configs(),
    st.sampled_from(sorted(SCHEMES)),
    st.sampled_from([1, 2, 4, 8, "2,4,8"]),
    st.sampled_from(["a100", "h100", None]),
    st.sampled_from([None, None, "compressed-tensors", "gptq", "awq"]),
    st.sampled_from(["vllm", "vllm", "vllm==0.21.0"]),
)
def test_fix_passes_and_is_equal_or_refuses(config, scheme, tp, gpu, format, engine):
    with tempfile.TemporaryDirectory() as scratch:
        source, out, again = (Path(scratch, name) for name in ("source", "out", "again"))
        write_checkpoint(source, config, scheme)
        options = {"tp": tp, "gpu": gpu, "format": format, "engine": engine}
        try:
            repack.fix(source, out, **options)
        except repack.FixRefusedError as refusal:
            assert str(refusal)
            assert not str(refusal).startswith(("The proof failed", "The rewritten"))
            assert list(Path(scratch).iterdir()) == [source]
            return
        for size in str(tp).split(","):
            report = repack.check(out, tp=int(size), gpu=gpu, engine=engine, depth="weights")
            assert report.verdict == "pass"
        np.testing.assert_allclose(layer_output(out), layer_output(source), rtol=1e-9, atol=1e-9)
        assert repack.fix(out, again, **options).steps == []
        assert fingerprint(again) == fingerprint(out)
