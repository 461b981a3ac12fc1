"""Command-line options that several commands share. Each is named as in the API."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from repack.runtime.device_names import DEVICES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

EXIT_STATUS = {"pass": 0, "fail": 1, "incomplete": 2}


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda c, wrap: wrap(c), reversed(decorators), command)


def token_count(typed: int | str) -> int:
    """As vLLM takes it: `32k` is 32,000, and `32K` is 32,768."""
    if not (found := re.fullmatch(r"(\d{1,12})([kK]?)", str(typed))):
        raise ValueError("it must be a number of tokens, such as 8192 or 32k")
    return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]]


revision = click.option("--revision", help="Branch, tag or commit of a Hub id.")
base = click.option("--base", metavar="MODEL", help="The model before it was quantized.")
base_or_auto = click.option(
    "--base", metavar="MODEL|auto", help="The model before it was quantized. auto asks its card."
)


def _unless_too_shallow(context: click.Context, option: click.Parameter, limit: Any) -> Any:
    """Whoever types a depth that has no probe does not mean the limits of repack.toml."""
    is_typed = context.get_parameter_source("depth") is ParameterSource.COMMANDLINE
    is_default = context.get_parameter_source(str(option.name)) is ParameterSource.DEFAULT_MAP
    return None if is_default and is_typed and context.params["depth"] != "probe" else limit


probe_option = functools.partial(click.option, callback=_unless_too_shallow)
gate = _together(
    probe_option("--max-kl", type=float, metavar="NATS", help="Fail above this KL from the base."),
    probe_option(
        "--max-perplexity-ratio",
        type=float,
        metavar="R",
        help="Fail above this many times the base's perplexity.",
    ),
    click.option(
        "--ignore",
        metavar="CODE",
        multiple=True,
        help="Leave out this rule's warnings. Repeatable.",
    ),
)
scheduler = click.option(
    "--scheduler", metavar="tcp://…", help="Run on this Dask cluster, which shares the files."
)
depth = click.option(
    "--depth",
    type=click.Choice(["headers", "weights", "probe"]),
    help="The last stage to run.  [default: probe; headers for a Hub id]",
)
device = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="auto",
    help="Where the model runs.",
)
TP_FLAGS = "--tp", "--tensor-parallel-size", "tp"
tp = click.option(*TP_FLAGS, type=int, default=1, help="Tensor-parallel size.  [default: 1]")
engine = _together(
    click.option("--engine", help="vllm, sglang, or a release such as vllm==0.26.0."),
    click.option(
        "--engine-python", metavar="PYTHON", help="Ask the engine that is installed there."
    ),
    click.option(
        "--dtype",
        default="auto",
        metavar="float16|bfloat16|float32",
        help="As passed to the engine.",
    ),
    click.option("--quantization", metavar="fp8", help="As passed to the engine."),
    click.option(
        *("--expert-parallel", "--enable-expert-parallel", "expert_parallel"),
        is_flag=True,
        help="Share out whole experts among the GPUs.",
    ),
    click.option("--cuda-toolkit", is_flag=True, help="The serving host has nvcc."),
    click.option(
        "--trust-remote-code", is_flag=True, help="The engine may run the checkpoint's code."
    ),
    click.option(
        "--max-model-len", type=token_count, metavar="N", help="The context that must fit."
    ),
    click.option(
        "--kv-cache-dtype",
        type=click.Choice(["auto", "fp8"]),
        default="auto",
        help="As passed to the engine.",
    ),
    click.option(
        "--gpu-memory-utilization", type=float, metavar="F", help="As passed to the engine."
    ),
)
gpu = click.option("--gpu", help="A name such as a100, 4090 or mi300x, sm_80, or auto.")


def _unless_overridden(context: click.Context, option: click.Parameter, fleet: Any) -> Any:
    """Whoever types --tp or --gpu means that target, and not those of repack.toml."""
    sources = [context.get_parameter_source(name) for name in (str(option.name), "tp", "gpu")]
    is_overridden = ParameterSource.COMMANDLINE in sources[1:]
    return () if is_overridden and sources[0] is ParameterSource.DEFAULT_MAP else fleet


fleet = click.option(
    "--target",
    metavar="tp=4,gpu=a100",
    multiple=True,
    callback=_unless_overridden,
    help="One of several targets. The options above fill in what it leaves out.",
)
target = _together(tp, gpu, engine, fleet)


def output(command: Callable[..., Any]) -> Callable[..., Any]:
    """`--json`, `--markdown` and `--html`, handed to the command as one `console`."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @click.option("--markdown", "as_markdown", is_flag=True, help="Print the result as Markdown.")
    @click.option(
        "--html",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Also write the result as one HTML page.",
    )
    @functools.wraps(command)
    def with_console(*, as_json: bool, as_markdown: bool, html: Path | None, **options: Any) -> Any:
        from repack.report.console import Console

        if as_json and as_markdown:
            raise click.UsageError("Choose one of --json and --markdown.")
        return command(console=Console(as_json, as_markdown, html and html.expanduser()), **options)

    return with_console
