import hashlib
import pickle
import time

import numpy as np
import pytest

import repack
from repack.engines.target import Target
from repack.validate.scan import bulk, run
from repack.validate.subject import Subject
from repack.workers import start_workers
from tests.support.editing import edit_json, edit_quantization, edit_scheme, edit_tensors, raw
from tests.support.families import family_config
from tests.support.faults import ATTN, MLP
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.paths import CHECKPOINTS, ROOT
from tests.support.synthetic import SCHEMES, llama, write_checkpoint

UP = f"{MLP}.up_proj"
NAN, INF = float("nan"), float("inf")


def scan(folder, **options):
    with start_workers() as workers:
        return run.scan_weights(Subject(repack.load(folder), Target()), workers, **options)


@pytest.mark.parametrize(
    ("source", "tensor", "value", "code", "severity"),
    [
        ("gptq-v1-w4-g128", f"{UP}.scales", INF, "non-finite-scale", "error"),
        ("awq-gemm-w4-g128", f"{UP}.scales", -INF, "non-finite-scale", "error"),
        ("ct-marlin24-w4-g128", f"{MLP}.down_proj.scale_packed", NAN, "non-finite-scale", "error"),
        ("fp8-block-scale-inv", f"{UP}.weight_scale_inv", NAN, "non-finite-scale", "error"),
        ("fp8-gptqmodel-block", f"{UP}.weight_scale_inv", 0, "non-finite-scale", "error"),
        ("fp8-static-tensor", f"{UP}.weight_scale", NAN, "non-finite-scale", "error"),
        ("ct-mxfp4", f"{UP}.weight_scale", 255, "non-finite-scale", "error"),
        ("ct-nvfp4", f"{UP}.weight_global_scale", INF, "non-finite-scale", "error"),
        ("ct-nvfp4", f"{UP}.weight_global_scale", 0, "zero-scale", "error"),
        ("ct-w4a16-g128-sym", f"{UP}.weight_scale", 0, "zero-scale", "error"),
        ("ct-w4a16-actorder-group", f"{UP}.weight_scale", 0, "zero-scale", "error"),
        ("ct-fp8-static-tensor", f"{UP}.weight_scale", 0, "zero-scale", "error"),
        ("ct-fp8-block", f"{UP}.weight_scale", 0, "zero-scale", "error"),
        ("gptq-v1-w4-asym", f"{UP}.scales", 0, "zero-scale", "error"),
        ("ct-mxfp4", f"{UP}.weight_scale", 0, "zero-scale", "warning"),
        ("ct-nvfp4", f"{UP}.weight_scale", -96, "negative-scale", "error"),
        ("ct-w8a8-int", f"{UP}.weight_scale", -0.0005, "negative-scale", "warning"),
        ("ct-w4a16-g128-sym", f"{UP}.weight_scale", 1e30, "huge-weight", "error"),
        ("ct-mxfp4", f"{UP}.weight_scale", 200, "huge-weight", "error"),
        ("ct-fp8-static-tensor", f"{UP}.weight_scale", 5000, "huge-weight", "error"),
        ("ct-w4a16-g128-sym", f"{UP}.weight_scale", 8, "implausible-scale", "warning"),
        ("ct-fp8-static-tensor", f"{UP}.weight_scale", 1, "implausible-scale", "warning"),
        ("ct-fp8-static-tensor", f"{UP}.weight_scale", 1e-12, "implausible-scale", "warning"),
        ("ct-fp8-static-tensor", f"{UP}.input_scale", 0, "activation-scale", "error"),
        ("fp8-static-tensor", f"{UP}.input_scale", -1, "activation-scale", "error"),
        ("ct-nvfp4", f"{UP}.input_global_scale", INF, "activation-scale", "error"),
        ("ct-fp8-static-tensor", f"{UP}.input_scale", 1e30, "activation-scale", "warning"),
        ("ct-fp8-static-tensor", f"{UP}.input_scale", 200, "fused-input-scales", "warning"),
        ("ct-nvfp4", f"{ATTN}.k_proj.input_global_scale", 0.002, "fused-input-scales", "warning"),
        ("ct-fp8-kv-cache", f"{ATTN}.v_scale", NAN, "kv-scale", "error"),
        ("ct-w8a8-int", "model.norm.weight", NAN, "non-finite-weight", "error"),
        ("awq-gemm-w4-g128", f"{ATTN}.k_proj.bias", -INF, "non-finite-weight", "error"),
        ("ct-w4a16-moe", f"{MLP}.gate.weight", INF, "non-finite-weight", "error"),
        ("ct-w8a8-int", "model.embed_tokens.weight", -NAN, "non-finite-weight", "error"),
        ("ct-fp8-block", f"{UP}.weight", -NAN, "non-finite-weight", "error"),
        ("ct-sparse-bitmask", f"{UP}.compressed", NAN, "non-finite-weight", "error"),
        (
            "ct2024-sparse-bitmask",
            "model.norm.weight.compressed",
            INF,
            "non-finite-weight",
            "error",
        ),
        ("ct-w8a8-int", "model.embed_tokens.weight", -3e20, "huge-weight", "error"),
        ("ct-w4a16-actorder-group", f"{UP}.weight_g_idx", -1, "group-index-damaged", "error"),
        ("gptq-v1-w4-g128", f"{UP}.g_idx", 0, "group-index-damaged", "error"),
        ("gptq-v1-w4-g128", f"{UP}.qzeros", 0x77777077, "zero-points-not-symmetric", "error"),
        ("ct-w4a16-g128-sym", f"{UP}.weight_shape", 128, "stored-shape", "error"),
        ("ct-sparse24-bitmask-bf16", f"{UP}.shape", 64, "stored-shape", "error"),
        ("ct-sparse-bitmask", f"{UP}.row_offsets", 7, "bitmask-damaged", "error"),
        ("ct-sparse-bitmask", f"{UP}.bitmask", 255, "bitmask-damaged", "error"),
        ("ct-sparse24-bitmask-bf16", f"{UP}.bitmask", 0x17, "bitmask-damaged", "error"),
        ("ct-marlin24-w4-channel", f"{UP}.meta", 0x4441, "marlin24-metadata", "error"),
    ],
)
def test_one_bad_value_at_the_very_end_is_found(source, tensor, value, code, severity, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[tensor].reshape(-1)[-1] = value
    sole_fault(folder, code, severity, tensor.rpartition(".")[0])


def test_a_kv_scale_that_was_cast_to_an_integer_is_zero(copy):
    folder = copy("ct-fp8-kv-cache")
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.v_scale"] = tensors[f"{ATTN}.v_scale"].astype("int32")
    sole_fault(folder, "kv-scale", "error", ATTN)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_weights_of_every_scheme_are_clean(scheme, tmp_path):
    assert scan(write_checkpoint(tmp_path / "m", llama(), scheme)).findings == []


@pytest.mark.parametrize("folder", sorted((ROOT / "fixtures" / "modules").iterdir()), ids=str)
def test_modules_from_real_packers_are_clean(folder):
    assert scan(folder).findings == []


def test_a_whole_row_of_float16_scales_may_have_underflowed(copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.down_proj.scales"][:, 5] = 0
    sole_fault(folder, "zero-scale", "warning", "row 5")


@pytest.mark.parametrize("scheme", ["w4a16", "gptq", "w8a8"])
def test_outliers_are_told_from_a_module_that_is_too_large_throughout(scheme, tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), scheme)
    name = f"{UP}.scales" if scheme == "gptq" else f"{UP}.weight_scale"
    with edit_tensors(folder) as tensors:
        tensors[name].reshape(-1)[::2] *= 64
    assert scan(folder).findings == []
    with edit_tensors(folder) as tensors:
        tensors[name].reshape(-1)[1::2] *= 64
    sole_fault(folder, "implausible-scale", "warning", UP)


@pytest.mark.parametrize(
    ("source", "suffix"),
    [("gptq-v1-w4-g128", "weight_scale"), ("ct-fp8-static-tensor", "weight_g_idx")],
)
def test_a_stray_tensor_is_not_read_as_part_of_its_module(source, suffix, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[f"{UP}.{suffix}"] = np.zeros(4, np.float16)
    sole_fault(folder, "unexpected-tensor", "error", UP)


def test_a_fault_in_80_layers_is_one_finding(tmp_path):
    config = llama(num_hidden_layers=80, hidden_size=128, intermediate_size=128)
    folder = write_checkpoint(tmp_path / "m", config)
    with edit_tensors(folder) as tensors:
        for layer in range(80):
            tensors[f"model.layers.{layer}.mlp.up_proj.weight_scale"][layer] = NAN
    assert len(sole_fault(folder, "non-finite-scale", "error", "80 such scales").modules) == 80


def test_one_bad_scale_among_100_000_tensors_is_named(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8, "num_experts": 1}
    folder = write_checkpoint(tmp_path / "m", family_config("qwen3_moe", **sizes), "w8a16")
    with edit_json(folder / "config.json") as config:
        config["num_experts"] = experts = 5600
    with edit_tensors(folder) as tensors:
        for name, array in list(tensors.items()):
            if ".experts.0." in name:
                tensors |= {
                    name.replace("experts.0.", f"experts.{n}."): array for n in range(experts)
                }
            elif name.endswith("mlp.gate.weight"):
                tensors[name] = array.repeat(experts, axis=0)
        name = "model.layers.1.mlp.experts.4321.up_proj.weight_scale"
        tensors[name] = tensors[name].copy()
        tensors[name][7] = NAN
        assert len(tensors) > 100_000
    sole_fault(folder, "non-finite-scale", "error", f"{name}[7, 0] is NaN")


@pytest.mark.parametrize("source", ["ct-fp8-block", "ct-sparse24-dense", "ct-marlin24-w4-g128"])
def test_cutting_tensors_into_chunks_changes_nothing(source, copy, monkeypatch):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        codes = max((t for n, t in tensors.items() if n.startswith(UP)), key=lambda t: t.nbytes)
        raw(codes)[9000:21000] = 0
        raw(codes)[30000:30008] = 0xFF
    whole = scan(folder)
    monkeypatch.setattr(bulk, "CHUNK_BYTES", 2048)
    assert whole.findings
    assert scan(folder) == whole


@pytest.mark.parametrize("scheme", ["w4a16", "gptq", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("strip_bytes", [8, 1024, 2 << 20])
def test_each_expert_answers_for_its_own_scales(tmp_path, monkeypatch, scheme, strip_bytes):
    for module in ("validate.scan.floats", "validate.scan.scales", "formats.weight"):
        monkeypatch.setattr(f"repack.{module}.STRIP_BYTES", strip_bytes)
    config = family_config("qwen3_moe", num_experts=8, moe_intermediate_size=256)
    folder = write_checkpoint(tmp_path / "model", config, scheme)
    broken = [f"model.layers.1.mlp.experts.{expert}.up_proj" for expert in (2, 7)]
    model = repack.load(folder)
    largest = {name: model.weight(name).factors.max() for name in model.modules if "expert" in name}
    found = scan(folder).statistics
    assert {name: found[name].scale_max for name in largest} == largest

    with edit_tensors(folder) as tensors:
        for name, corner in zip(broken, (0, -1), strict=True):
            tensors[f"{name}.{model.weight(name).scale}"][corner, corner] = NAN
    assert list(sole_fault(folder, "non-finite-scale", "error").modules) == broken


def test_tasks_and_results_pickle():
    for task in run._tasks(repack.load(CHECKPOINTS / "ct-nvfp4")):
        [result] = run._run_tasks([pickle.loads(pickle.dumps(task))])
        assert [pickle.loads(pickle.dumps(result))] == run._run_tasks([task])


def test_outliers_that_trail_off_are_left_alone(copy):
    folder = copy("ct-w8a16-channel")
    with edit_tensors(folder) as tensors:
        scales = tensors[f"{UP}.weight_scale"]
        scales[:10, 0] *= (1.8 ** np.arange(10)).astype(scales.dtype)
        scales[20:40] = 1e-30
    assert faults(folder) == []


def test_scales_that_are_all_too_large(copy):
    folder = copy("ct-w4a16-g128-sym")
    with edit_tensors(folder) as tensors:
        for name in tensors:
            tensors[name] *= 1024 if name.endswith("scale") else 1
    assert len(sole_fault(folder, "implausible-scale", "warning").modules) == 7


def test_a_mask_may_be_infinite(copy):
    folder = copy("ct-w8a8-int")
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.masked_bias"] = np.array(-INF, np.float16)
    assert scan(folder).findings == []


def test_reciprocal_scales_are_called_that(copy):
    folder = copy("fp8-gptqmodel-block")
    with edit_quantization(folder) as quantization:
        del quantization["weight_scale_semantics"]
        quantization["activation_scheme"] = "dynamic"
    sole_fault(folder, "huge-weight", "error", "reciprocals")


@pytest.mark.parametrize(
    ("source", "tensor", "byte", "severity"),
    [
        ("ct-w4a16-g128-sym", f"{UP}.weight_packed", 0x88, "error"),
        ("ct-fp8-block", f"{UP}.weight", 0, "error"),
        ("ct-fp8-block", "model.embed_tokens.weight", 0, "error"),
        ("ct-fp8-block", "model.norm.weight", 0, "error"),
    ],
)
def test_an_empty_module_is_one_finding(source, tensor, byte, severity, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        raw(tensors[tensor])[:] = byte
    sole_fault(folder, "all-zero-weight", severity, tensor.rpartition(".")[0])


def test_a_layer_that_is_switched_off_is_only_a_warning(copy):
    folder = copy("ct-fp8-block")
    with edit_tensors(folder) as tensors:
        for module in (f"{ATTN}.o_proj", f"{MLP}.down_proj"):
            raw(tensors[f"{module}.weight"])[:] = 0
    sole_fault(folder, "all-zero-weight", "warning")


def test_a_code_that_is_wider_than_declared(copy):
    folder = copy("ct-w8a8-int")
    with edit_scheme(folder) as scheme:
        scheme["num_bits"] = 4
    sole_fault(folder, "code-out-of-range", "error", "num_bits")


def test_a_wrong_stored_shape_is_repaired(copy):
    folder = copy("ct-w4a16-g128-sym")
    with edit_tensors(folder) as tensors:
        tensors[f"{UP}.weight_shape"][:] = 256, 384
    sole_fault(folder, "stored-shape", "error", "[256, 384]")
    assert_repaired(folder)


def test_a_tied_head_that_is_another_matrix(copy):
    folder = copy("ct-w8a8-int")
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert faults(folder) == []
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"][::-1]
    sole_fault(folder, "tied-head-differs", "error")


@pytest.mark.parametrize("record", ["blob name", "download record"])
def test_a_flipped_code_is_caught_by_the_hash_of_the_download(record, copy, tmp_path):
    folder = copy("ct-w4a16-g128-sym")
    path = folder / "model.safetensors"
    content = bytearray(path.read_bytes())
    digest = hashlib.sha256(content).hexdigest()
    if record == "blob name":
        path.symlink_to(path.rename(tmp_path / digest))
    else:
        records = folder / ".cache" / "huggingface" / "download"
        records.mkdir(parents=True)
        (records / f"{path.name}.metadata").write_text(
            f"{'0' * 40}\n{digest}\n{time.time() + 60}\n"
        )
    assert scan(folder, checksums=True).findings == []

    content[repack.load(folder).modules[UP].parts["weight_packed"].offset] ^= 1
    path.write_bytes(content)
    assert [finding.code for finding in scan(folder, checksums=True).findings] == [
        "checksum-mismatch"
    ]
