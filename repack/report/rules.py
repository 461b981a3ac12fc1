"""The rules as reference text, for `explain` and for docs/rules.md."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from repack.checkpoint.json_file import Json
from repack.checkpoint.source import expand_home
from repack.errors import UsageError
from repack.report.document import Block, Command, Document, Facts, Paragraphs
from repack.report.result import STAMP, Result
from repack.validate.catalog import all_rules, find_rule
from repack.validate.explain import match_log, read_end
from repack.validate.rule import RULES, Rule


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    title: str
    rules: Sequence[Rule]
    next_command: Command | None = None
    brief: bool = False

    def to_dict(self) -> Json:
        fields = ("code", "stage", "severity", "blame", "explanation", "remedy")
        rules = [{name: getattr(rule, name) for name in fields} for rule in self.rules]
        command = self.next_command.line if self.next_command else None
        return {**STAMP, "rules": rules, "next_command": command}

    def document(self) -> Document:
        blocks: list[Block] = [Paragraphs(rule.code, _paragraphs(rule)) for rule in self.rules]
        if self.brief:
            blocks = [
                Facts([(rule.code, rule.summary) for rule in rules], f"At depth {stage}")
                for stage, rules in groupby(self.rules, attrgetter("stage"))
            ]
        return Document(self.title, None, blocks, self.next_command)


def explain(subject: str | None) -> Explanation:
    """`subject` is a rule's code, a log file, a log's text, or `-` for a log on stdin."""
    if subject == "-":
        return explain_log(read_end(sys.stdin.buffer))
    if subject is None or subject in RULES:
        return explain_code(subject)
    if not os.path.lexists(path := expand_home(subject)):
        is_text = len(subject.split()) > 1 and not subject.endswith((".log", ".txt"))
        try:
            return explain_log(subject) if is_text else explain_code(subject)
        except UsageError as error:
            raise UsageError(f"No file has that name. {error}") from None
    try:
        with path.open("rb") as log:
            return explain_log(read_end(log))
    except OSError as error:
        raise UsageError(f"{subject:.200}: {error.strerror}") from None


def explain_code(code: str | None) -> Explanation:
    """One rule in full or, with no code, a line on each."""
    if code is None:
        return Explanation("Rules", all_rules(), brief=True)
    return Explanation("", [find_rule(code)])


def explain_log(log: str) -> Explanation:
    rules = match_log(log)
    title = "The likely causes, the likeliest first" if rules else "No rule matches this log."
    line = "repack check MODEL --tp N --gpu GPU --engine vllm==VERSION"
    return Explanation(title, rules, Command("For the numbers, and the fix if there is one", line))


def reference_page(rules: Sequence[Rule]) -> str:
    lines = [
        "# Rules",
        "Every finding has one of these codes, and `repack explain CODE` prints the same text.\n"
        "The severity is the usual one: a rule may raise or lower it for the case at hand.\n"
        "`make docs` writes this page from the rules' source.",
    ]
    for stage, of_stage in groupby(rules, attrgetter("stage")):
        lines.append(f"## At depth `{stage}`")
        for rule in of_stage:
            lines += [f"### {rule.code}", *_paragraphs(rule)]
    return "\n\n".join(lines) + "\n"


def _paragraphs(rule: Rule) -> list[str]:
    kind = "An error" if rule.severity == "error" else "A warning"
    return [
        *(" ".join(paragraph.split()) for paragraph in rule.explanation.split("\n\n")),
        f"{kind} at depth {rule.stage}; the {rule.blame} is at fault. Remedy: {rule.remedy}",
    ]
