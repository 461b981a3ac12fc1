"""The `repack` command: parse, call the API, print."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from repack import defaults, options
from repack.errors import FixRefusedError, OutputError, RepackError
from repack.gc_pause import RARELY
from repack.model.needs import OUTPUT_METHODS
from repack.signals import handle_signals
from repack.version import __version__

if TYPE_CHECKING:
    from repack.report.console import Console

HUB_COMMANDS = ("upload", "serve")
WITH_DEFAULTS = ("check", "fix", "plan", "upload")
INTERRUPTED = 130
NEEDLESS_PACKAGES = {"accelerate", "kernels", "librosa", "scipy", "sklearn", "torchaudio"}
"""Numba and transformers take seconds to import these, if they find them. Only lm-eval uses any."""


class _Commands(click.Group):
    """Turns repack's errors into a message and an exit status, and loads Hub commands late."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *HUB_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in HUB_COMMANDS:
            return super().get_command(ctx, cmd_name)
        from repack.hub import commands

        command: click.Command = getattr(commands, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RepackError as error:
            from repack.report.console import say

            say(f"error: {error}")
            ctx.exit(1 if isinstance(error, FixRefusedError | OutputError) else 2)
        except KeyboardInterrupt:
            from repack.report.console import say

            say("Interrupted.")
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="repack")
@click.pass_context
def repack(context: click.Context) -> None:
    """Check a quantized checkpoint against its engine and your GPUs, and repack it exactly.

    \b
    Example:
      repack check ./my-model --tp 4 --gpu a100
    """
    if (name := context.invoked_subcommand) in WITH_DEFAULTS and defaults.FILE.exists():
        commands = {n: c for n in WITH_DEFAULTS if (c := repack.get_command(context, n))}
        context.default_map = {name: defaults.read_defaults(commands[name], [*commands.values()])}


def main() -> None:
    gc.set_threshold(RARELY)
    endings: list[SystemExit] = []
    atexit.register(_leave_at_once, endings)  # the first to be registered is the last to run
    handle_signals()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads slow NumPy's import
    os.environ.setdefault("GOMP_SPINCOUNT", "0")  # torch's idle threads starve a busy machine
    if "eval" not in sys.argv:
        sys.modules.update(dict.fromkeys(NEEDLESS_PACKAGES - sys.modules.keys()))  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        repack(prog_name="repack")
    except SystemExit as ending:
        endings.append(ending)  # its frames hold all that was read
        raise
    except OSError as error:  # such as a full disk under --help, or no descriptors left
        from repack.report.console import say

        say(f"error: {error}")
        os._exit(2)  # a usual exit would try to flush stdout again


def _leave_at_once(endings: list[SystemExit]) -> None:
    """Python would free each object in turn, which takes seconds once torch is loaded."""
    if endings and isinstance(status := endings[0].code, int):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()
        os._exit(status)


@repack.command()
@click.argument("source")
@options.target
@options.depth
@options.base_or_auto
@options.gate
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.revision
@options.probe_option("--text", metavar="FILE", help="Probe with this text, not the built-in one.")
@options.probe_option("--tokens", type=int, help="How many tokens the probe scores.")
@options.device
@click.option("--endpoint", metavar="URL", help="Probe this OpenAI-compatible server too.")
@options.scheduler
@options.output
def check(console: "Console", source: str, **choices: Any) -> None:
    """Say whether a checkpoint will load and talk sense.

    SOURCE is a folder, a Hub id or a lone config.json. The exit status is 0 for pass, 1 for fail
    and 2 for incomplete.

    \b
    Examples:
      repack check ./my-model --tp 4 --gpu a100
      repack check org/model --gpu h100 --json
    """
    from repack import api
    from repack.report.console import progress_bar

    with progress_bar() as progress:
        report = api.check(source, progress=progress, before_probe=console.before_probe, **choices)
    console.show(report)
    sys.exit(options.EXIT_STATUS[report.verdict])


@repack.command()
@click.argument("source")
@click.argument("out")
@click.option(
    *options.TP_FLAGS, default="1", metavar="N[,N…]", help="Every TP size that OUT must run at."
)
@options.gpu
@options.engine
@options.fleet
@click.option(
    "--format",
    type=click.Choice(OUTPUT_METHODS),
    help="Convert to this.  [default: keep the format if the target reads it]",
)
@click.option("--scales", type=click.Choice(["channel"]), help="Spread per-tensor FP8 scales.")
@options.base
@click.option("--allow-lossy", is_flag=True, help="Allow steps that round, and measure them.")
@click.option("--dry-run", is_flag=True, help="Show the plan, from headers, and write nothing.")
@click.option("--max-shard-size", default="5GB", metavar="SIZE", show_default=True)
@options.revision
@options.scheduler
@options.output
def fix(console: "Console", source: str, out: str, **choices: Any) -> None:
    """Write a copy that runs on the target and computes the same.

    SOURCE is never changed. OUT appears only once it has been read back, proved equal and
    checked. The exit status is 1, and nothing is written, if an error would remain.

    \b
    Examples:
      repack fix ./my-model ./my-model-tp --tp 2,4,8 --gpu a100
      repack fix ./old-gptq ./new --format compressed-tensors
    """
    from repack import api
    from repack.report.console import progress_bar
    from repack.report.fix import FixRefusal

    try:
        with progress_bar() as progress:
            console.show(api.fix(source, out, progress=progress, **choices))
    except FixRefusedError as error:
        console.show(FixRefusal(source, str(error)))
        sys.exit(1)


@repack.command()
@click.argument("model", metavar="BASE")
@options.target
@click.option("--recipe", metavar="FILE", help="Write the best as a recipe for llm-compressor.")
@options.revision
@options.output
def plan(console: "Console", model: str, **choices: Any) -> None:
    """Say how to quantize a model so that it runs on the target.

    BASE is a folder, a Hub id or a lone config.json. The exit status is 1 if no scheme runs there.

    \b
    Example:
      repack plan org/model --target gpu=l4 --target tp=2,gpu=h100 --recipe recipe.yaml
    """
    from repack import api

    advice = api.plan(model, **choices)
    console.show(advice)
    sys.exit(options.EXIT_STATUS[advice.verdict])


@repack.command()
@click.argument("source")
@click.option(*options.TP_FLAGS, metavar="N[,N…]", help="The table's columns.  [default: 1,2,4,8]")
@click.option("--gpu", metavar="GPU[,GPU…]", help="The table's rows.")
@options.engine
@options.revision
@options.output
def inspect(console: "Console", source: str, **choices: Any) -> None:
    """Show what a checkpoint is, and on which GPUs it runs.

    \b
    Example:
      repack inspect ./my-model --gpu a100,h100
    """
    from repack import api

    inspection = api.inspect(source, **choices)
    console.show(inspection)
    sys.exit(1 if inspection.errors else 0)


@repack.command()
@click.argument("a")
@click.argument("b")
@options.scheduler
@options.output
def diff(console: "Console", a: str, b: str, scheduler: str | None) -> None:
    """Say whether two checkpoints compute the same, and if not, where.

    The exit status is 0 if they do and 1 if they do not.

    \b
    Example:
      repack diff ./my-model ./my-model-tp
    """
    from repack import api
    from repack.report.console import progress_bar

    with progress_bar() as progress:
        result = api.diff(a, b, scheduler=scheduler, progress=progress)
    console.show(result)
    sys.exit(0 if result.same else 1)


@repack.command("eval")
@click.argument("source")
@click.option("--tasks", required=True, metavar="TASK[,TASK…]", help="Names, or YAML files.")
@options.base_or_auto
@click.option("--include-path", metavar="FOLDER", help="A folder of task files.")
@click.option("--limit", type=click.IntRange(1), help="Documents to score in each task.")
@click.option("--num-fewshot", type=click.IntRange(0), help="Examples in each prompt.")
@options.device
@options.revision
@options.output
def evaluate(console: "Console", source: str, **choices: Any) -> None:
    """Run lm-eval's tasks on any format that repack reads.

    \b
    Example:
      repack eval ./my-model --tasks wikitext,arc_easy --limit 200
    """
    from repack import api
    from repack.report.console import progress_bar

    with progress_bar() as progress:
        result = api.evaluate(source, progress=progress, **choices)
    console.show(result)


@repack.command()
@click.argument("code", metavar="[CODE|LOG|-]", required=False)
@options.output
def explain(console: "Console", code: str | None) -> None:
    """Explain a rule, or rank the causes of an error in an engine's log.

    LOG is a file or the error's text, and - is stdin. With no argument, list the rules. The exit
    status is 1 if no rule matches the log.

    \b
    Examples:
      repack explain group-split
      repack explain vllm.log
    """
    from repack.report import rules

    explanation = rules.explain(code)
    console.show(explanation)
    sys.exit(0 if explanation.rules else 1)
