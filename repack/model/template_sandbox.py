"""Renders a chat template as transformers does. A script, run by `chat_template` in a child.

Jinja's sandbox keeps a template from the system, but not from using all of its time and memory.
"""

import json
import resource
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CHARACTERS = 1 << 20


class DeclinedError(TemplateError):
    """The template itself turns the chat down."""


class GenerationBlock(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def decline(message: str) -> NoReturn:
    raise DeclinedError(message)


def to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def render(source: str, contexts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": decline, "strftime_now": datetime.now().strftime}
    try:
        template = environment.from_string(source)
    except TemplateSyntaxError as error:
        return [{"fault": f"does not compile: line {error.lineno}: {error.message}"}]
    outcomes: list[dict[str, Any]] = []
    for context in contexts:
        try:
            outcomes.append({"text": template.render(context)[:MOST_CHARACTERS]})
        except DeclinedError as error:
            outcomes.append({"fault": f"declines the chat: {error!s:.200}", "is_meant": True})
        except Exception as error:
            outcomes.append({"fault": f"stops with {type(error).__name__}: {error!s:.200}"})
    return outcomes


if __name__ == "__main__":
    seconds, memory = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    json.dump(render(*json.load(sys.stdin)), sys.stdout)
