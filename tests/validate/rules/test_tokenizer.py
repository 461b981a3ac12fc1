import pytest

from tests.support.editing import edit_json
from tests.support.findings import assert_repaired, faults, sole_fault

TEMPLATE = (
    "{# {% if #}{%- for m in messages -%}{% if m.role == '%} {% if' %}{{ {'a': '}}'}['a'] }}"
    "{% endif %}{{ m.content + '<|im_end|>' }}{%- endfor %}"
)


@pytest.fixture
def folder(copy):
    return copy("ct-w8a8-int")


def add_token(folder, number, content):
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": number, "content": content}
        )


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_without_its_tokenizer_a_checkpoint_does_not_pass(name, folder):
    (folder / name).unlink()
    assert sole_fault(folder, "tokenizer-missing", "warning", name).verdict == "incomplete"


def test_a_class_that_does_not_exist(folder):
    with edit_json(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] += "Fast"
    sole_fault(folder, "tokenizer-class", "warning", "TokenizersBackendFast")
    assert_repaired(folder)


def test_a_tokenizer_saved_by_transformers_5_fails_on_the_releases_that_run_on_4(folder):
    with edit_json(folder / "tokenizer_config.json") as config:
        config["extra_special_tokens"] = ["!"]
    old = {"engine": "vllm==0.17.0", "gpu": "h100"}
    assert faults(folder) == []
    assert [(f.code, f.severity) for f in faults(folder, **old)] == [
        ("tokenizer-class", "error")
    ] * 2
    assert_repaired(folder, **old)


def test_a_tokenizer_that_is_only_remote_code(folder):
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    with edit_json(folder / "tokenizer_config.json") as config:
        config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    sole_fault(folder, "remote-code", "error", "Own")
    assert faults(folder, trust_remote_code=True) == []


def test_padding_to_a_fixed_length(folder):
    padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["padding"] = padding | {"strategy": "BatchLongest"}
    assert faults(folder) == []
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["padding"] = padding | {"strategy": {"Fixed": 512}}
    sole_fault(folder, "tokenizer-truncates", "warning", "padding")
    assert_repaired(folder)


def test_the_tokenizer_of_a_larger_model(folder):
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["model"]["vocab"] |= {f"t{number}": number for number in range(256, 300)}
    sole_fault(folder, "tokenizer-too-large", "error", "299", "256")


def test_an_added_token_beyond_the_embedding_matters_only_if_it_is_used(folder):
    add_token(folder, 256, "<|user|>")
    assert faults(folder) == []
    (folder / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}")
    sole_fault(folder, "tokenizer-too-large", "warning", "<|user|>")


def test_an_end_token_that_is_only_in_the_vocabulary(folder):
    with edit_json(folder / "tokenizer_config.json") as config:
        config["eos_token"] = {"content": '"', "__type": "AddedToken"}
    sole_fault(folder, "end-tokens", "warning", "is 1.")


def test_a_turn_that_ends_on_a_token_that_stops_nothing(folder):
    add_token(folder, 200, "<|im_end|>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sole_fault(folder, "end-tokens", "warning", "<|im_end|>")
    with edit_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = [200, 188]
    assert faults(folder) == []
