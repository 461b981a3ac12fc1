"""Seeded mutations of real headers, indexes and configs. `make fuzz` runs many more."""

import copy
import json
import os
import random
import shutil
from math import prod

import numpy as np
import pytest
import safetensors

import repack
from repack import limits
from repack.checkpoint.checkpoint import CONFIG, INDEX, read_checkpoint
from repack.checkpoint.header import read_header
from repack.checkpoint.source import open_checkpoint
from repack.checkpoint.store import MemoryStore
from repack.checkpoint.tensor import NUMPY_NAMES, numpy_dtype
from repack.engines.target import parse_target
from repack.formats.methods.detect import parse_method
from repack.formats.reading import SUFFIXES
from repack.model.model import read_model
from repack.report.check import Report
from repack.rewrite.offer import with_offers
from repack.validate.fleet import Outcomes
from repack.validate.subject import Subject
from tests.support.editing import copy_checkpoint, edit_json, edit_quantization, edit_tensors
from tests.support.paths import CHECKPOINT_NAMES, CHECKPOINTS

INPUTS = int(os.environ.get("REPACK_FUZZ_INPUTS", "6000"))
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 8, 16, 64, 128),
    *(2**31, 2**63, 2**64, 10**30, 1.5, 1e308),
    *("", "x", "4", "re:(", "re:.*", "Linear", "group", "block", "channel", "tensor", "token"),
    *("\ud800", "gptq", "awq", "fp8", "float", "marlin-24", "dense", "2:4", "F4", "U8"),
    *("../x", "\x00", "128x0"),
    *([], [[]], [0], [None], [1, 1], [0, 2**61, 2**61], ["a", 1], {}, {"a": {}}, {"weights": {}}),
]


def mutated_value(document, chance):
    """A copy of a JSON document with one to three values replaced, removed or moved."""
    document = json.loads(json.dumps(document))
    for _ in range(chance.randint(1, 3)):
        nodes, places = [document], []
        for node in nodes:
            for key in node if isinstance(node, dict) else range(len(node)):
                places.append((node, key))
                if isinstance(node[key], dict | list):
                    nodes.append(node[key])
        if not places:
            break
        (node, key), (other, other_key) = chance.choice(places), chance.choice(places)
        if chance.random() < 0.2:
            del node[key]
        else:
            value = other[other_key] if chance.random() < 0.2 else chance.choice(ODD_VALUES)
            node[key] = copy.deepcopy(value)
    return document


def mutated_bytes(content, chance):
    start = chance.randrange(len(content))
    stop = start + chance.choice([0, 1, 1, 2, 20])
    pieces = [
        b"",
        chance.randbytes(1),
        b" ",
        b"0",
        b"-",
        b".0",
        b"\\ud800",
        b'"a":1,',
        b'"dtype":"U8",',
    ]
    return content[:start] + chance.choice([*pieces, content[start:stop] * 2]) + content[stop:]


def mutated_text(document, chance):
    if chance.random() < 0.3:
        return mutated_bytes(json.dumps(document).encode(), chance)
    return json.dumps(mutated_value(document, chance)).encode()


def test_fuzz_headers_against_the_safetensors_library():
    chance, accepted = random.Random(1), 0
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "b": {"dtype": "U8", "shape": [0, 1], "data_offsets": [8, 8], "note": "x"},
        "c": {"dtype": "F4", "shape": [8], "data_offsets": [8, 12]},
    }
    for _ in range(INPUTS):
        text = mutated_text(header, chance)
        content = len(text).to_bytes(8, "little") + text + bytes(12)
        content = mutated_bytes(content, chance) if chance.random() < 0.1 else content
        try:
            tensors = read_header(MemoryStore("", {"w": content}), "w")
        except repack.CheckpointError:
            continue
        assert tensors.keys() == dict(safetensors.deserialize(content)).keys(), content
        accepted += 1
    assert 0 < accepted < INPUTS / 2


def test_fuzz_quantization_configs():
    chance, accepted = random.Random(2), 0
    seeds = [repack.load(CHECKPOINTS / name).method.raw for name in CHECKPOINT_NAMES]
    for _ in range(INPUTS):
        try:
            method = parse_method(mutated_value(chance.choice(seeds), chance))
            scheme = method.encoding_of(["model.layers.0.mlp.up_proj"], "Linear").weights
        except repack.CheckpointError:
            continue
        assert scheme is None or min(scheme.grid((256, 384))) >= 1
        accepted += 1
    assert 0 < accepted < INPUTS


def test_fuzz_indexes():
    chance, accepted = random.Random(3), 0
    index = {
        "metadata": {"total_size": 4},
        "weight_map": {"a": "a.safetensors", "b": "b.safetensors"},
    }
    for _ in range(INPUTS):
        files = {CONFIG: b"{}", INDEX: mutated_text(index, chance)}
        checkpoint = read_checkpoint(MemoryStore("", files))
        assert (checkpoint.index is None) == (INDEX in checkpoint.unreadable)
        accepted += checkpoint.index is not None
    assert 0 < accepted < INPUTS


@pytest.mark.parametrize("half", [0, 1])
def test_fuzz_whole_header_checks(half):
    """Any side file may be mutated, and the rules, the engine and the planner all see it."""
    chance, verdicts = random.Random(half), set()
    seeds = [open_checkpoint(CHECKPOINTS / name) for name in CHECKPOINT_NAMES]
    targets = [parse_target(tp=2, gpu="a100"), parse_target(engine="vllm==0.5.4", gpu="h100")]
    for _ in range(INPUTS // 20):
        store = chance.choice(seeds).store
        others = [
            name for name in store.files if name.endswith(".json") and name != "expected.json"
        ]
        name = CONFIG if chance.random() < 0.7 else chance.choice(others)
        text = mutated_text(json.loads(store.read(name, 0, store.files[name])), chance)
        model = read_model(read_checkpoint(MemoryStore("model", {name: text}, behind=store)))
        subject = Subject(model, chance.choice(targets))
        outcomes = with_offers(Outcomes.of_headers(subject, [subject.target]))
        report = Report.of(outcomes, strict=False, comparison=None)
        assert repr(report).encode()
        verdicts.add(report.verdict)
    assert verdicts == {"pass", "fail", "incomplete"}


def mutate_tensor(tensors, chance):
    """Drops, renames, reshapes, retypes or overwrites one tensor. The file stays valid."""
    name = chance.choice(sorted(tensors))
    array = tensors.pop(name)
    shape, dtype = list(array.shape), array.dtype
    match chance.randrange(8):
        case 0:
            return
        case 1:
            name = f"{name.rpartition('.')[0]}.{chance.choice(sorted(SUFFIXES))}"
        case 2:
            name = chance.choice([f"model.{name}", name.replace("0", "9"), name.partition(".")[2]])
        case 3:
            shape = chance.choice([[], [0], [1], shape[::-1], [*shape, 1], [array.size]])
        case 4 if shape:
            axis = chance.randrange(len(shape))
            shape[axis] = chance.choice([0, 1, shape[axis] // 2, shape[axis] + 1, 2 * shape[axis]])
        case 5:
            dtype = chance.choice(list(map(numpy_dtype, NUMPY_NAMES)))
    content = array.tobytes()
    if chance.random() < 0.4 or not content:
        content = chance.choice([b"\0", b"\xff", chance.randbytes(7)])
    stored = np.resize(np.frombuffer(content, np.uint8), prod(shape) * dtype.itemsize)
    tensors[name] = stored.view(dtype).reshape(shape)


@pytest.mark.filterwarnings("error")
def test_fuzz_tensors_through_the_whole_check(tmp_path):
    chance, verdicts = random.Random(4), set()
    for _ in range(INPUTS // 30):
        folder = copy_checkpoint(chance.choice(CHECKPOINT_NAMES), tmp_path / "model")
        file = chance.choice(sorted(folder.glob("*.safetensors")))
        with edit_tensors(folder, file.name) as tensors:
            for _ in range(min(chance.randint(1, 3), len(tensors))):
                mutate_tensor(tensors, chance)
        report = repack.check(folder, depth="weights")
        assert repr(report).encode() and repr(repack.inspect(folder, gpu="a100", tp=1)).encode()
        verdicts.add(report.verdict)
        shutil.rmtree(folder)
    assert verdicts >= {"pass", "fail"}


def too_many(key, number):
    def damage(folder):
        with edit_json(folder / CONFIG) as config:
            config[key] = number

    return damage


def ignoring(*patterns):
    def damage(folder):
        with edit_quantization(folder) as labels:
            labels["ignore"] += [f"re:{pattern}" for pattern in patterns]

    return damage


def grown(name, size):
    return lambda folder: os.truncate(folder / name, size + 1)


def crowded(name):
    return lambda folder: (folder / name).write_bytes(b"[" + b"[]," * (limits.JSON_VALUES // 2))


def many_tensors(folder):
    """Each of two shards is within the limit. They are counted, and so need not be valid."""
    header = b"::::" * (limits.TENSORS // 2 + 1)
    for name in ("a.safetensors", "b.safetensors"):
        (folder / name).write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        *((crowded(name), "more values than") for name in (CONFIG, INDEX, "tokenizer.json")),
        (many_tensors, "1,000,000 tensors"),
        (grown(CONFIG, limits.CONFIG_BYTES), "over the limit"),
        (lambda folder: (folder / CONFIG).write_text("[" * 10**6), "nested deeper"),
        (
            lambda folder: (folder / CONFIG).write_text('{"a":' * 99 + "1" + "}" * 99),
            "nested deeper",
        ),
        (too_many("num_hidden_layers", 10**9), "num_hidden_layers"),
        (too_many("hidden_size", 10**12), "hidden_size"),
        (too_many("num_experts", 200_000), "more modules than the limit"),
        (ignoring(r"(?:(?:.|..|\w|\w\w?)+)+(?<=\d{3})"), "takes too long"),
        (ignoring("((a{1000}){1000}){1000}"), "repeats more than"),
        (ignoring(*map(str, range(limits.PATTERNS + 1))), "more patterns than the limit"),
    ],
)
def test_input_past_a_limit_is_refused_with_the_cause(damage, cause, tmp_path):
    folder = copy_checkpoint("ct-w4a16-moe", tmp_path / "model")
    damage(folder)
    report = repack.check(folder, depth="headers")
    assert report.verdict == "fail"
    assert cause in report.findings[0].message
