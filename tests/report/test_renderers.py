import json
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

import repack
from repack.engines.problem import REFUSED
from repack.report import html, markdown
from repack.report.document import Bullets, Command, Document, Facts, Plot, Table, Toned
from repack.report.plot import draw
from repack.report.rules import reference_page
from repack.validate.catalog import all_rules
from repack.validate.finding import Finding
from tests.support.paths import CHECKPOINTS, ROOT

HOSTILE = [
    "<script>alert(1)</script>",
    "@everyone",
    "[click](https://example.com)",
    "` <img src=x> `",
    "```\n<b>x</b>",
    "`a` `` <i>b</i>",
    "a|<u>b</u>\\|<u>c</u>",
    "www.example.com",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.open, self.prose, self.text = set(), [], "", ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open.append(tag)

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        self.text += data
        self.prose += "" if "code" in self.open else data


def full_of(text):
    finding = Finding(
        "a-code", REFUSED, "fail", text, (text,), f"Do:  repack {text}", "checkpoint", "headers"
    )
    table = Table(text, [text], [[Toned(text)]], [text])
    blocks = [
        finding,
        Facts([(text, text)]),
        Bullets(text, [text]),
        table,
        Plot(text, {text: {0: 1}}),
    ]
    return Document(text, Toned(text), blocks, Command(text, text))


@pytest.mark.parametrize("text", HOSTILE)
def test_names_stay_text_in_html(text):
    page = Page(html.render_page(full_of(text)))
    assert page.tags == Page(html.render_page(full_of("plain"))).tags
    assert text.replace("\n", "\\n") in page.text


@pytest.mark.parametrize("text", HOSTILE)
def test_names_stay_text_in_markdown(text):
    page = Page(MarkdownIt("commonmark").enable("table").render(markdown.render(full_of(text))))
    assert not page.tags & {"script", "img", "a", "b", "i", "u"}
    assert not any(sign in page.prose for sign in ("@", "example.com"))


def test_markdown_keeps_code_spans_whole_and_figures_plain():
    text = "Run `repack check x`. KL is 0.3 ± 0.02 (in model.scale[0, 1]), after 'a \\n b'."
    assert markdown.render(Document("", None, [Bullets("", [text])], byline="")).endswith(
        "- Run `repack check x`. KL is 0.3 ± 0.02 (in `model.scale[0, 1]`), after `'a \\n b'`.\n"
    )


def test_plots_have_round_ticks_and_a_series_keeps_its_colour():
    first = Plot("", {"a": {0: 0.013, 29: 0.27}, "b": {0: 0.1}}, is_share=True)
    second = Plot("", {"b": {0: 3.7, 29: 2280}}, logarithmic=True)
    pictures = [picture for _, picture in draw([first, second])]
    ticks = [re.findall(r'"end">([^<]*)', picture) for picture in pictures]
    assert ticks == [["0%", "10%", "20%", "30%"], ["1", "10", "100", "1,000", "10,000"]]
    assert len({re.findall(r'<g fill="(#\w+)"', picture)[-1] for picture in pictures}) == 1


def test_a_report_names_what_a_model_card_needs(tmp_path):
    source = CHECKPOINTS / "ct-w8a16-channel"
    base = repack.fix(source, tmp_path / "original", format="dense").out
    report = repack.check(source, base=base, depth="weights", gpu="a100")
    for text in (report.to_markdown(), report.to_html()):
        for words in (str(base), repack.__version__, "A100", "int8", "Where it runs"):
            assert words in text
    assert "Weight error against the base" in report.to_html()


def test_the_page_of_a_check_has_the_grid_and_plots_and_fetches_nothing():
    text = repack.check(CHECKPOINTS / "ct-marlin24-w4-g128", depth="weights").to_html()
    page = Page(text)
    assert {"table", "svg"} <= page.tags
    assert all(title in page.text for title in ("Where it runs", "Largest scale", "Share of zeros"))
    assert not page.tags & {"script", "link", "img"}
    assert "url(" not in text


def test_every_result_has_every_form(tmp_path):
    source = CHECKPOINTS / "ct-w8a16-channel"
    results = [
        repack.check(source, depth="weights"),
        repack.inspect(source),
        repack.fix(source, tmp_path / "out", format="dense"),
        repack.diff(source, tmp_path / "out"),
    ]
    for result in results:
        assert json.loads(result.to_json())["schema"] == 1
        for text in (repr(result), result._repr_html_(), result.to_markdown()):
            assert "ct-w8a16-channel" in text


def test_the_rule_reference_is_up_to_date():
    assert (ROOT / "docs" / "rules.md").read_text() == reference_page(all_rules()), (
        "run `make docs`"
    )


def test_another_targets_doubt_stays_out_of_the_grid():
    source = CHECKPOINTS / "ct-w4a16-g128-sym"
    alone = repack.check(source, depth="headers", gpu="a100").to_markdown()
    targets = ["gpu=a100", "gpu=a100,engine=vllm==9.0"]
    both = repack.check(source, depth="headers", target=targets).to_markdown()
    assert "INCOMPLETE" in both and "```\nvllm serve" in both
    [row] = (line for line in alone.splitlines() if line.startswith("| A100 |"))
    assert "runs" in row and row in both
