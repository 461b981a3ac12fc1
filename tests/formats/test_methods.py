"""What each method reads from its producer's config, and that it can say the same again."""

import pytest

import repack
from repack.errors import CheckpointError
from repack.formats.methods.detect import parse_method
from repack.formats.methods.patterns import Globs
from repack.formats.spec import DENSE, FP8_PER_TENSOR
from tests.support.paths import CHECKPOINTS, EXPORTS

DOWN, KEY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj"
EXPORT_FOLDERS = sorted(EXPORTS.iterdir())
ONE_OF_EACH = [
    *EXPORT_FOLDERS,
    *(CHECKPOINTS / name for name in ("awq-gemm-w4-g128", "fp8-block-scale-inv")),
]


def by_name(folder):
    return folder.name


@pytest.mark.parametrize("folder", EXPORT_FOLDERS, ids=by_name)
def test_the_config_declares_what_the_tensors_hold(folder):
    model = repack.load(folder)
    assert model.unknown_format is None
    assert any(module.declared.weights for module in model.modules.values())
    for module in model.modules.values():
        assert (module.spec.encoding, module.reading.mismatches) == (module.declared, ()), (
            module.name
        )


@pytest.mark.parametrize("folder", ONE_OF_EACH, ids=by_name)
def test_a_method_reads_back_what_it_describes(folder):
    model = repack.load(folder)
    linears = {
        name: module.declared
        for module in model.modules.values()
        for name in module.listed_names
        if "embed" not in name
    }
    method = parse_method(model.method.describe(linears, model.method.kv_scheme))
    assert method.kv_scheme == model.method.kv_scheme
    for name, encoding in linears.items():
        assert method.encoding_of([name], "Head" if name == "lm_head" else "Linear") == encoding


@pytest.mark.parametrize("folder", ONE_OF_EACH, ids=by_name)
def test_ignoring_a_module_leaves_its_neighbours(folder):
    method = repack.load(folder).method
    edited = parse_method(method.raw | method.with_ignored([DOWN]))
    assert edited.encoding_of([DOWN], "Linear") == DENSE
    assert edited.encoding_of([KEY], "Linear") == method.encoding_of([KEY], "Linear") != DENSE
    if method.ignore_keys:
        restored = parse_method(edited.raw | edited.without_ignored([DOWN]))
        assert restored.encoding_of([DOWN], "Linear") == method.encoding_of([DOWN], "Linear")


@pytest.mark.parametrize("name", ["modelopt-mixed", "modelopt-nvfp4-kv-fp8", "modelopt-mxfp8"])
def test_modelopts_side_file_is_written_as_modelopt_writes_it(name):
    model = repack.load(EXPORTS / name)
    [(file, content)] = model.method.side_file_contents().items()
    assert content == model.side_files.json(file)


@pytest.mark.parametrize("name", ["modelopt-nvfp4-kv-fp8", "quark-fp8-kv-fp8"])
def test_the_cache_scheme_is_read(name):
    assert repack.load(EXPORTS / name).method.kv_scheme == FP8_PER_TENSOR


@pytest.mark.parametrize(
    ("raw", "phrase"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "KV-cache"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "act_bits": 8}, "activations"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}, "int4"),
        ({"quant_method": "quark", "export": {"weight_format": "fake_quantized"}}, "fake"),
        ({"quant_method": "hqq"}, "hqq"),
    ],
)
def test_settings_that_are_not_modelled_are_named(raw, phrase):
    assert phrase in parse_method(raw).unsupported


def test_a_name_in_auto_rounds_extra_config_wins_over_a_pattern():
    extra = {".*_proj": {"bits": 8}, "mlp.down_proj": {"bits": 16}}
    method = parse_method({"quant_method": "auto-round", "bits": 4, "extra_config": extra})
    assert method.encoding_of([DOWN], "Linear") == DENSE
    assert method.encoding_of([KEY], "Linear").weights.bits == 8


def test_globs_match_whole_names_and_plain_entries_match_anywhere_if_asked():
    entries = ["model.layers.1*", "model.layers.2.mlp.*", "self_attn.k"]
    assert Globs(entries).first_match(["model.layers.12.mlp.up_proj"]) == entries[0]
    assert Globs(entries).first_match(["model.layers.2.mlp.up_proj"]) == entries[1]
    assert Globs(entries).first_match([KEY, "model.layers.22.mlp.up_proj"]) is None
    assert Globs(entries, anywhere=True).first_match([KEY]) == entries[2]
    with pytest.raises(CheckpointError, match="limit"):
        Globs([f"*{number}" for number in range(5000)])
