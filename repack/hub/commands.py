"""The commands `upload` and `serve`."""

import os
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from repack import options
from repack.errors import MissingExtraError
from repack.hub.webhook.settings import WebhookSettings
from repack.validate.finding import STAGES

if TYPE_CHECKING:
    from repack.report.console import Console

_GIGABYTES = click.FloatRange(0, 1e6, min_open=True)
_SECONDS = click.IntRange(0, 7 * 86_400)

_setting = partial(click.option, show_default=True)


@click.command()
@click.argument("source")
@click.argument("repo_id")
@options.target
@click.option(
    "--depth",
    type=click.Choice(STAGES),
    default="probe",
    show_default=True,
    help="The last stage to run.",
)
@options.base_or_auto
@options.gate
@options.device
@options.scheduler
@click.option(
    "--include",
    metavar="GLOB",
    multiple=True,
    help="Send these files too, beside the model, its card and its licence. Repeat it for more.",
)
@click.option("--strict", is_flag=True, help="Stop on warnings too.")
@click.option("--allow-incomplete", is_flag=True, help="Upload even if a stage could not run.")
@click.option("--public", is_flag=True, help="Make a new repo public.  [default: private]")
@click.option("--create-pr", is_flag=True, help="Open a pull request, and leave main alone.")
@click.option("--dry-run", is_flag=True, help="Check and show the plan, but write nothing.")
@options.output
def upload(console: "Console", source: str, repo_id: str, **choices: Any) -> None:
    """Upload a checkpoint to the Hub, if it passes the check.

    SOURCE is a folder. The upload to REPO_ID is one commit, and a new repo is private.

    \b
    Example:
      repack upload ./my-model org/my-model --tp 4 --gpu a100 --dry-run
    """
    from repack.hub.upload import upload
    from repack.report.console import progress_bar, say

    with progress_bar() as progress:
        choices |= {
            "before_probe": console.before_probe,
            "on_plan": console.preview,
            "progress": progress,
        }
        result = upload(source, repo_id, **choices)
    console.show(result)
    if result.plan and result.plan.private and choices["public"]:
        say(f"{result.repo_id} stays private: --public applies only to a new repo.")
    sys.exit(0 if result.plan else options.EXIT_STATUS[result.report.verdict])


@click.command()
@_setting(
    "--watch",
    metavar="OWNER[/REPO]",
    multiple=True,
    required=True,
    envvar="REPACK_WATCH",
    show_envvar=True,
    help="Act on this user, organisation or repo. Repeat it for more.",
)
@_setting("--host", default="127.0.0.1", help="The address to listen on.")
@_setting("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes a free one.")
@_setting(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    default="repack-state",
    help="The folder for the database and for downloads.",
)
@_setting(
    "--depth",
    type=click.Choice(STAGES),
    default=WebhookSettings.depth,
    help="The last stage to run.",
)
@options.target
@_setting(
    "--base",
    type=click.Choice(["auto", "none"]),
    default=WebhookSettings.base,
    help="auto samples a quantized model against the base that its card names.",
)
@options.scheduler
@_setting(
    "--time-limit",
    type=click.IntRange(1, 86_400),
    default=WebhookSettings.time_limit,
    help="Seconds for one check.",
)
@_setting(
    "--memory-limit",
    type=_GIGABYTES,
    default=WebhookSettings.memory_limit,
    help="GB for one check.",
)
@_setting(
    "--download-limit",
    type=_GIGABYTES,
    default=WebhookSettings.download_limit,
    help="GB for one check.",
)
@_setting(
    "--settle",
    type=_SECONDS,
    default=WebhookSettings.settle,
    help="Seconds from a push to its check.",
)
@_setting(
    "--patience",
    type=_SECONDS,
    default=WebhookSettings.patience,
    help="Seconds without a push before missing files count as a fault.",
)
def serve(host: str, port: int, state: Path, target: tuple[str, ...], **choices: Any) -> None:
    """Check every push to some Hub repos, and report there.

    Needs WEBHOOK_SECRET and a Hub token. If WEBHOOK_PAYLOAD is set, as it is in a Hugging Face
    Job, it handles that one delivery and exits.

    \b
    Example:
      repack serve --watch my-org --target tp=1,gpu=l4 --target tp=4,gpu=a100
    """
    from repack.engines.fleet import fleet_options, parse_fleet
    from repack.hub.webhook.once import handle_once

    own = {f.name: choices.pop(f.name) for f in fields(WebhookSettings) if f.name in choices}
    parse_fleet(target, choices)  # a bad one should stop the server, and not each check
    settings = WebhookSettings(targets=fleet_options(target, choices), **own)
    if (payload := os.environ.get("WEBHOOK_PAYLOAD")) is not None:
        sys.exit(0 if handle_once(os.fsencode(payload), settings, state.expanduser()) else 2)
    try:
        from repack.hub.webhook.server import run_server
    except ModuleNotFoundError:
        raise MissingExtraError("repack serve", "serve") from None
    run_server(settings, host, port, state.expanduser())
