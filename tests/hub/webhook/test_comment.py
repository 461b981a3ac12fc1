from markdown_it import MarkdownIt

from repack.hub.webhook.comment import parse_comment, write_comment, write_section
from repack.hub.webhook.isolation import CheckSummary
from repack.hub.webhook.payload import Push
from tests.support.stand_in_hub import COMMENT_CHARACTERS


def section(branch, verdict, text="Fine."):
    push = Push("acme/model", f"refs/heads/{branch}", None, "b" * 40)
    return write_section(push, CheckSummary(verdict, text))


def test_sections_are_read_back_with_failures_first():
    sections = [section("main", "pass"), section("--><b>@everyone", "fail")]
    comment = write_comment(sections)
    assert parse_comment(comment) == sections[::-1]
    assert "<code>--&gt;&lt;b&gt;@everyone</code>" in MarkdownIt().render(comment)


def test_long_reports_are_cut_outside_code_spans():
    text = "\n\n".join(["Name: `<script>" + "x" * 997 + "`"] * 100)
    sections = [section(f"b{n}", "pass", text) for n in range(9)] + [section("main", "fail", text)]
    comment = write_comment(sections)
    assert len(comment) <= COMMENT_CHARACTERS
    assert parse_comment(comment)[0] == sections[-1]
    assert "The rest is left out" in sections[-1].text
    assert "<script>" not in MarkdownIt().render(comment)
