"""Runs the `repack` command in this process."""

import json

from click.testing import CliRunner

from repack import cli


def run(*arguments, **options):
    words = list(map(str, arguments))
    return CliRunner().invoke(cli.repack, words, catch_exceptions=False, **options)


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)
