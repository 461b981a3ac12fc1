"""The settings and tensor shapes of checkpoints that real producers saved, without their values.

    python -m tools.engines.producers CHECKPOINT ...

adds those checkpoints to the table, each under its folder's name.
"""

import sys
from pathlib import Path

import msgspec

from repack.checkpoint.checkpoint import CONFIG, read_checkpoint
from repack.checkpoint.json_file import Json, dump_json
from repack.checkpoint.store import FolderStore
from repack.checkpoint.writer import Entry, create_shards
from repack.engines.oracle.headers import settings_files
from repack.model.tables import GeneratedTable
from tests.support.paths import ROOT
from tools.readers.tables import read_table, write_table


class Export(msgspec.Struct):
    files: dict[str, Json]
    tensors: dict[str, tuple[str, tuple[int, ...]]]

    @property
    def model_type(self) -> str:
        return self.files[CONFIG]["model_type"]


EXPORTS = GeneratedTable(ROOT / "fixtures" / "engines" / "producers.json.gz", Export)


def write_export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    for file, settings in EXPORTS[name].files.items():
        (folder / file).write_bytes(dump_json(settings))
    create_shards(folder, [{key: Entry(*each) for key, each in EXPORTS[name].tensors.items()}])


def read_export(folder: Path) -> Export:
    checkpoint = read_checkpoint(FolderStore(folder))
    tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    return Export(settings_files(checkpoint), tensors)


if __name__ == "__main__":
    added = {folder.name: read_export(folder) for folder in map(Path, sys.argv[1:])}
    rows = read_table(EXPORTS.path) | msgspec.to_builtins(added)
    write_table(EXPORTS.path, dict(sorted(rows.items())))
