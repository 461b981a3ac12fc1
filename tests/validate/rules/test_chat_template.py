import pytest

from repack.model import chat_template
from tests.support.editing import edit_json
from tests.support.findings import faults, sole_fault
from tools.differential.samples import TEMPLATE

CONTENT = "{{ messages[0].content }}"
SOUND = [
    TEMPLATE,
    "{{ messages[1].content if messages[0].role == 'system' else raise_exception('No system') }}",
    "{% for part in messages[0].content %}{{ part['text'] + eos_token }}{% endfor %}",
    "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}"
    "{% break %}{% endfor %}",
    "{{ strftime_now('%Y') }}{% if tools is not none %}{{ tools[0].name }}{% endif %}" + CONTENT,
]
BROKEN = {
    '{% for m in messages %}{% if m.role = "user" %}{% endif %}{% endfor %}': "line 1",
    "{{ messages[0].content | no_such_filter }}": "no_such_filter",
    "{{ bos_token + messages[0].content }}": "bos_token",
    "{{ messages.__class__.__mro__[1] }}": "SecurityError",
    "{{ messages[0].role }}: {{ messages[0].text }}": "leaves out",
    "": "leaves out",
    "{{ 'x' * 10**10 }}": "MemoryError",
    "{{ 9 ** (9 ** 9) }}": "within 1 s",
}


@pytest.fixture
def folder(copy):
    return copy("ct-w8a8-int")


@pytest.mark.parametrize("template", SOUND)
def test_a_template_may_use_all_that_transformers_offers(template, folder):
    (folder / "chat_template.jinja").write_text(template)
    assert faults(folder, "headers") == []


@pytest.mark.parametrize(("template", "cause"), BROKEN.items())
def test_a_template_that_cannot_serve_a_chat_is_an_error(template, cause, folder, monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS", 1)
    (folder / "chat_template.jinja").write_text(template)
    sole_fault(folder, "chat-template-broken", "error", cause, depth="headers")


def test_a_template_that_declines_every_usual_chat_is_not_vouched_for(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Name a language') }}")
    finding = sole_fault(folder, "chat-template-broken", "warning", "language", depth="headers")
    assert finding.verdict == "incomplete"


def test_of_named_templates_the_default_is_rendered(folder):
    named = {"tool_use": "{{ tools[0].name }}", "default": CONTENT}
    with edit_json(folder / "tokenizer_config.json") as config:
        config["chat_template"] = [{"name": n, "template": text} for n, text in named.items()]
    assert faults(folder, "headers") == []
