"""Adds one release to the tables of what engines register and what their libraries accept."""

import json
import os
import subprocess
import tempfile

from repack.engines.readers.tables import ARGUMENTS, REGISTRIES
from repack.engines.releases import SGLANG, Release
from repack.model.tables import GeneratedTable
from tools.engines.environment import site_of
from tools.readers import releases
from tools.readers.tables import Json, read_table, write_table


def record_registry(release: Release, python: str) -> None:
    site = site_of(python)
    row = _sglang_registry(python) if release.engine == SGLANG else releases.registry(site)
    _add_row(REGISTRIES[release.engine], release.number, row)
    if (pin := row["compressed_tensors"]) not in ARGUMENTS:
        _add_row(ARGUMENTS, pin, releases.ask("arguments", site))


def _sglang_registry(python: str) -> Json:
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [python, "-m", "tools.engines.sglang_registry", answer.name]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": "."}, check=True)
        return json.load(answer)


def _add_row(table: GeneratedTable, number: str, row: Json) -> None:
    rows = read_table(table.path) | {number: row}
    in_order = sorted(rows, key=lambda each: [int(part) for part in each.split(".")])
    write_table(table.path, {each: rows[each] for each in in_order})
