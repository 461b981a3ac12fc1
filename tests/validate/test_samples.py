"""The comparison with the base, through `repack.check`. Each base is its model, as floats."""

import shutil

import numpy as np
import pytest

import repack
from repack.errors import UsageError
from repack.validate.samples import fetching
from tests.support.editing import copy_checkpoint, edit_tensors
from tests.support.findings import faults, sole_fault
from tests.support.hub_models import files_of
from tests.support.misplacing import DAMAGE, stored_parts
from tests.support.synthetic import llama, write_checkpoint

CONFIG = llama(num_hidden_layers=3, num_key_value_heads=4, attention_bias=True)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
MOE = llama(model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **EXPERTS)
LAYER = "model.layers.1."
CODES = {
    "zeroed": "zeroed-module",
    "swapped": "misplaced-module",
    "repeated": "misplaced-module",
    "shifted in part": "foreign-module",
    "from another model": "foreign-module",
    "wrongly scaled": "rescaled-module",
}


def with_base(folder, scheme="w4a16", config=CONFIG):
    model = write_checkpoint(folder / "model", config, scheme)
    repack.fix(model, folder / "base", format="dense")
    (folder / "base" / "repack.json").unlink()
    return model, folder / "base"


@pytest.fixture
def floats(tmp_path):
    """A model of floats, which is easy to edit, and its base."""
    base = with_base(tmp_path)[1]
    return shutil.copytree(base, tmp_path / "floats"), base


def named(model, base=None, **options):
    return {
        f.code: set(f.modules) for f in faults(model, base=base, **options) if f.stage == "weights"
    }


def samples(model, base, **options):
    return repack.check(model, base=base, **{"depth": "weights"} | options).to_dict()["base"][
        "samples"
    ]


def multiply(folder, factors):
    with edit_tensors(folder) as tensors:
        for name, factor in factors.items():
            tensors[name] = (tensors[name].astype(np.float32) * factor).astype(tensors[name].dtype)


def smooth(folder):
    """As AWQ does: along each norm, from v to o, and from up to down."""
    draw = np.random.default_rng(0)
    for layer in (f"model.layers.{number}." for number in range(3)):
        first, second, heads = np.exp(draw.normal(0.5, 0.5, (3, 256)))
        channels = np.exp(draw.normal(-0.5, 0.5, 512))
        factors = {
            "input_layernorm.weight": 1 / first,
            "self_attn.q_proj.weight": first,
            "self_attn.k_proj.weight": first,
            "self_attn.v_proj.weight": first / heads[:, None],
            "self_attn.v_proj.bias": 1 / heads,
            "self_attn.o_proj.weight": heads,
            "post_attention_layernorm.weight": 1 / second,
            "mlp.gate_proj.weight": second,
            "mlp.up_proj.weight": second / channels[:, None],
            "mlp.down_proj.weight": channels,
        }
        multiply(folder, {layer + name: factor for name, factor in factors.items()})


@pytest.mark.parametrize("scheme", ["w4a16", "gptq-act-order", "awq", "fp8-block", "nvfp4"])
def test_each_kind_of_damage_names_its_module_and_no_other(tmp_path, scheme):
    model, base = with_base(tmp_path, scheme)
    assert named(model, base) == {}
    draw = np.random.default_rng(1)
    for number, (kind, damage) in enumerate(DAMAGE.items()):
        copy = shutil.copytree(model, tmp_path / kind)
        role = ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj")[number % 3]
        module, other = (repack.load(copy).modules[f"model.layers.{n}.{role}"] for n in (1, 2))
        damage(stored_parts(module), module, stored_parts(other), draw)
        found = named(copy, base)
        expected = {module.name, other.name} if kind == "swapped" else {module.name}
        assert set().union(*found.values()) == expected, kind
        assert CODES[kind] in found or kind == "zeroed", kind
        report = repack.check(copy, base=base, depth="weights")
        assert report.verdict == "fail", kind
        assert ("See layers 1 and 2." in report.to_json()) == (kind == "swapped")


@pytest.mark.parametrize(
    ("factor", "code"),
    [(0, "all-zero-weight"), (2, "rescaled-module"), (np.linspace(0.5, 2, 256), "foreign-module")],
)
def test_a_norm_is_compared_too(floats, factor, code):
    multiply(floats[0], {f"{LAYER}input_layernorm.weight": factor})
    assert named(*floats) == {code: {f"{LAYER}input_layernorm.weight"}}


def test_a_zeroed_bias_shows_only_beside_the_base(floats):
    bias = f"{LAYER}self_attn.q_proj.bias"
    multiply(floats[0], {bias: 0})
    assert named(floats[0]) == {}
    assert named(*floats) == {"zeroed-module": {bias}}


def test_dead_rows_may_round_to_zero_and_an_outlier_may_be_clipped(floats):
    name, is_live = f"{LAYER}mlp.up_proj.weight", np.arange(512)[:, None] % 3 == 0
    multiply(floats[0], {name: is_live, f"{LAYER}mlp.gate_proj.weight": 0})
    multiply(floats[1], {name: np.where(is_live, 1, 1e-4), f"{LAYER}mlp.gate_proj.weight": 1e-20})
    for folder, outlier in zip(floats, (1, 2), strict=True):
        with edit_tensors(folder) as tensors:
            tensors[f"{LAYER}self_attn.q_proj.weight"][:, 5] = outlier
    assert not named(*floats).keys() & {"zeroed-module", "rescaled-module", "foreign-module"}


def test_smoothing_is_no_damage_and_hides_none(floats):
    smooth(floats[0])
    assert named(*floats) == {}
    assert max(samples(*floats)["relative_errors"].values()) < 0.02
    multiply(floats[0], {f"{LAYER}self_attn.k_proj.weight": 1.5, f"{LAYER}mlp.down_proj.weight": 2})
    blamed = ("self_attn.k_proj", "mlp.up_proj", "mlp.down_proj")
    assert named(*floats) == {"rescaled-module": {LAYER + name for name in blamed}}


def test_a_smoothed_model_with_the_bases_norm_is_damaged(floats):
    smooth(floats[0])
    norm = f"{LAYER}input_layernorm.weight"
    with edit_tensors(floats[0]) as tensors:
        tensors[norm] = repack.load(floats[1]).tensors[norm].array()
    assert f"{LAYER}self_attn.q_proj" in named(*floats)["rescaled-module"]


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_our_own_padding_is_no_damage_and_hides_none(hub, tmp_path, model_type):
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 640}
    kind = {"model_type": model_type, "architectures": [f"{model_type.title()}ForCausalLM"]}
    config = llama(num_hidden_layers=2, attention_bias=model_type == "llama", pad_token_id=0)
    model, base = with_base(tmp_path, "w4a16-g64", config | sizes | kind)
    out = repack.fix(model, tmp_path / "out", tp=4, gpu="a100").out
    assert repack.load(out).config["num_attention_heads"] > 6
    hub.add_repo("acme/padded", files_of(out))
    for found in (samples(out, base), samples("acme/padded", base, depth=None)):
        assert found["not_compared"] == {} and max(found["relative_errors"].values()) < 0.005
        assert found["vectors"] == len(repack.load(base).tensors)
    assert named(out, base) == {}
    name = f"{LAYER}self_attn.o_proj"
    module, other = (repack.load(out).modules[each] for each in (name, name.replace("1", "0")))
    DAMAGE["repeated"](stored_parts(module), module, stored_parts(other), None)
    assert named(out, base) == {"misplaced-module": {name}}


def test_act_order_that_fix_sorted_away_is_no_damage(tmp_path):
    model, base = with_base(tmp_path, "gptq-act-order", llama(num_hidden_layers=3))
    out = repack.fix(model, tmp_path / "out", allow_lossy=True).out
    assert repack.load(out).weight(f"{LAYER}mlp.down_proj").group_index is None
    assert named(out, base) == {}
    assert samples(out, base)["not_compared"] == {}
    gate = repack.load(out).modules[f"{LAYER}mlp.gate_proj"]
    DAMAGE["wrongly scaled"](stored_parts(gate), gate, None, np.random.default_rng(0))
    assert named(out, base) == {"rescaled-module": {gate.name}}


@pytest.mark.parametrize("whole", [True, False], ids=["the residual stream", "v and o"])
def test_a_rotated_model_cannot_be_compared_and_passes(floats, whole):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(256, 256)))[0]
    with edit_tensors(floats[0]) as tensors:
        for name, matrix in tensors.items():
            if matrix.ndim == 2 and (whole or "v_proj" in name or "o_proj" in name):
                values = matrix.astype(np.float32)
                values = values @ rotation if values.shape[1] == 256 else rotation @ values
                tensors[name] = values.astype(matrix.dtype)
    report = repack.check(floats[0], base=floats[1], depth="weights", strict=True)
    assert report.verdict == "pass"
    assert "cannot be compared" in report.to_dict()["notes"][0]
    assert len(report.comparison.errors) == (0 if whole else 3 * 5 + 2)


def train(folder, prefix=""):
    draw = np.random.default_rng(0)
    with edit_tensors(folder) as tensors:
        for name in (name for name in tensors if name.startswith(prefix)):
            values = tensors[name].astype(np.float32)
            values += draw.normal(0, 0.05 * np.sqrt(np.square(values).mean()), values.shape)
            tensors[name] = values.astype(tensors[name].dtype)


def test_a_model_that_was_trained_further_passes(floats):
    train(floats[0])
    assert named(*floats) == {}
    assert samples(*floats)["trained_further"]


def test_a_layer_from_another_run_is_named(floats):
    train(floats[0], LAYER)
    [finding] = faults(floats[0], base=floats[1])
    assert (finding.code, finding.severity) == ("drifted-module", "error")
    assert f"{LAYER}mlp.up_proj" in finding.modules
    assert all(name.startswith(LAYER) for name in finding.modules)


def spread_errors(base, prefix=""):
    """Moves the base as far as GPTQ moves weights before it rounds them: all but one column."""
    draw = np.random.default_rng(0)
    with edit_tensors(base) as tensors:
        for name, matrix in tensors.items():
            if name.endswith("_proj.weight"):
                noise = draw.normal(0, 0.1 * matrix.astype(np.float32).std(), matrix.shape)
                noise[:, 7] *= name.startswith(prefix) and bool(prefix)
                tensors[name] = (matrix + noise).astype(matrix.dtype)


def test_a_module_from_another_run_shows_through_gptqs_own_error(tmp_path):
    model, base = with_base(tmp_path)
    name = f"{LAYER}mlp.up_proj"
    sibling = shutil.copytree(base, tmp_path / "sibling")
    spread_errors(base)
    assert named(model, base) == {}
    spread_errors(sibling, name)
    assert sole_fault(model, "drifted-module", "error", base=sibling).modules == (name,)


def test_floats_that_fix_decoded_are_neither_trained_nor_drifted(tmp_path):
    model, base = with_base(tmp_path)
    spread_errors(base)
    out = repack.fix(model, tmp_path / "out", format="dense").out
    assert named(out, base) == {}
    assert not samples(out, base)["trained_further"]


def test_a_layer_whose_rounding_was_tuned_is_no_damage(tmp_path):
    model, base = with_base(tmp_path)
    with edit_tensors(base) as tensors:
        for name, matrix in tensors.items():
            if name.startswith(LAYER) and matrix.ndim == 2:
                noise = np.random.default_rng(0).normal(0, 0.003, matrix.shape)
                tensors[name] = (matrix + noise).astype(matrix.dtype)
    assert not repack.check(model, base=base, depth="weights").outcome.errors


@pytest.mark.parametrize("scope", ["_proj", "mlp"])
def test_codes_in_another_order_fail_even_if_every_module_has_them(tmp_path, scope):
    model, base = with_base(tmp_path)
    with edit_tensors(model) as tensors:
        for name, words in tensors.items():
            if name.endswith("weight_packed") and scope in name:
                tensors[name] = words.byteswap()
    finding = sole_fault(model, "foreign-module", "error", "packed otherwise", base=base)
    assert len(finding.modules) == (21 if scope == "_proj" else 9)


@pytest.mark.parametrize(
    ("scope", "code", "verdict"),
    [("_proj", "not-compared", "incomplete"), ("", "wrong-base", "pass")],
)
def test_a_model_that_is_unrelated_throughout_is_not_failed(tmp_path, scope, code, verdict):
    model, base = with_base(tmp_path)
    draw = np.random.default_rng(0)
    with edit_tensors(base) as tensors:
        for name, matrix in tensors.items():
            if matrix.ndim == 2 and scope in name:
                tensors[name] = draw.normal(0, 0.02, matrix.shape).astype(matrix.dtype)
    sole_fault(model, code, "warning", "unrelated", base=base)
    assert repack.check(model, base=base, depth="weights").verdict == verdict


def test_experts_past_the_rate_limit_leave_the_check_incomplete(hub, tmp_path, monkeypatch):
    model, base = with_base(tmp_path, config=MOE)
    hub.add_repo("acme/base", files_of(base))
    assert repack.check(model, base="acme/base", depth="weights").verdict == "pass"
    monkeypatch.setattr(fetching, "REQUESTS", 10)
    sole_fault(model, "not-compared", "warning", "rate limit", base="acme/base")
    assert repack.check(model, base="acme/base", depth="weights").verdict == "incomplete"


def test_identical_layers_show_without_a_base_and_the_base_settles_them(floats):
    model, base = floats
    with edit_tensors(model) as tensors:
        for name in (name for name in tensors if name.startswith(LAYER)):
            tensors[name] = tensors[name.replace(".1.", ".0.")]
    assert len(named(model)["identical-layers"]) == 14
    assert named(model, base).keys() == {"misplaced-module"}
    assert named(model, model) == {}


@pytest.mark.parametrize("is_turned", [False, True])
def test_experts_meet_the_stacks_of_their_base(hub, tmp_path, is_turned):
    model, base = with_base(tmp_path, config=MOE)
    experts = "model.layers.0.mlp.experts"
    with edit_tensors(base) as tensors:
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{n}.{role}_proj.weight") for n in range(4)])
            for role in ("gate", "up", "down")
        )
        for name, stack in (("gate_up_proj", np.hstack([gate, up])), ("down_proj", down)):
            tensors[f"{experts}.{name}"] = stack.swapaxes(1, 2).copy() if is_turned else stack
    hub.add_repo("acme/base", files_of(base))
    assert faults(model, base=base) == []
    expert, other = (repack.load(model).modules[f"{experts}.{n}.up_proj"] for n in (1, 3))
    DAMAGE["repeated"](stored_parts(expert), expert, stored_parts(other), None)
    for where in (base, "acme/base"):
        assert named(model, where) == {"misplaced-module": {expert.name}}
        assert samples(model, where)["not_compared"] == {}


@pytest.mark.parametrize(
    "scheme", ["w4a16-asym", "w3a16", "gptq-asym", "gptq-act-order", "awq", "fp8-block", "nvfp4"]
)
def test_hub_repos_are_sampled_by_ranges(hub, tmp_path, scheme):
    model, base = with_base(tmp_path, scheme, llama(num_hidden_layers=2, intermediate_size=4096))
    down = repack.load(model).modules[f"{LAYER}mlp.down_proj"]
    DAMAGE["shifted in part"](stored_parts(down), down, None, np.random.default_rng(3))
    card = {"README.md": b"---\nbase_model:\n- acme/base\n---\n"}
    hub.add_repo("acme/model", files_of(model) | card)
    hub.add_repo("acme/base", files_of(base))
    report = repack.check("acme/model", base="auto")
    [finding] = (each for each in report.findings if each.stage == "weights")
    assert (finding.code, finding.modules) == ("foreign-module", (down.name,))
    assert sorted(report.comparison.errors.values())[-2] < 0.005
    assert report.to_dict()["base"]["source"] == "acme/base"
    assert "Sampled: weights." in repr(report)
    assert all("Range" in request.headers for request in hub.seen("GET .*safetensors"))


def test_a_hub_base_is_not_downloaded_for_the_weights_stage(hub, tmp_path):
    model, base = with_base(tmp_path)
    hub.add_repo("acme/base", files_of(base))
    assert (
        samples(model, "acme/base")["fetched_bytes"] < len(files_of(base)["model.safetensors"]) / 10
    )
    assert all("Range" in request.headers for request in hub.seen("GET .*safetensors"))
    assert samples(model, "acme/base", depth="headers") is None


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (None, "has no README.md"),
        ("# A model", "names no base_model"),
        ("---\nbase_model: [a/b, a/c]\n---", "names 2 base_models"),
        ("---\nbase_model: ../base\n---", "no Hub id"),
        ("---\nbase_model: a/b\nbase_model_relation: finetune\n---", "'finetune'"),
        ("---\nbase_model: [\n---", "names no base_model"),
    ],
)
def test_a_card_must_name_one_base(tmp_path, card, cause):
    model = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "model")
    if card:
        (model / "README.md").write_text(card)
    with pytest.raises(UsageError, match=cause):
        repack.check(model, base="auto", depth="weights")
