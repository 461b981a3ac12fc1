"""The files of an output that are not weights."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from repack import limits
from repack.checkpoint.checkpoint import CONFIG, is_weight_file
from repack.checkpoint.folder import shareable_files
from repack.checkpoint.json_file import Json, dump_json, read_file
from repack.formats.methods.detect import SIDE_CONFIGS
from repack.rewrite.plan import Plan
from repack.rewrite.receipt import RECEIPT
from repack.rewrite.recipe import RECIPE

_WEIGHT_COPIES = (".onnx", ".onnx_data", ".index.json")
_MISTRAL_CONFIG = "params.json"


@dataclass(frozen=True)
class SideFiles:
    contents: dict[str, Path | bytes]
    left_behind: list[str]
    """Files of the source that the output lacks, other than the weights that were read."""

    @property
    def nbytes(self) -> int:
        values = self.contents.values()
        return sum(len(v) if isinstance(v, bytes) else v.stat().st_size for v in values)

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                shutil.copyfile(content, folder / name)


def gather_side_files(plan: Plan, config: Json) -> SideFiles:
    model = plan.source.model
    checkpoint, store = model.checkpoint, model.checkpoint.store
    assert store.folder
    stale = set()
    if plan.draft.model.method.raw != plan.source.original_labels:
        stale = {*SIDE_CONFIGS}
    if any(before.encoding != after.encoding for _, before, after in plan.draft.changed()):
        stale.add(RECIPE)
    if plan.draft.changed():
        stale.add(_MISTRAL_CONFIG)

    found = shareable_files(store.folder)
    contents: dict[str, Path | bytes] = {
        name: path
        for name, path in found.items()
        if not (is_weight_file(path.name) or name.endswith(_WEIGHT_COPIES))
    }
    for name in contents.keys() & store.files.keys():
        if (
            name.endswith(".json")
            and (encoding := json.detect_encoding(store.read(name, 0, 4))) != "utf-8"
        ):
            text = read_file(store, name, limits.INDEX_BYTES).decode(encoding, "replace")
            contents[name] = text.encode()  # loaders stumble over a byte order mark
    contents |= plan.source.files
    contents = {name: content for name, content in contents.items() if name not in stale}
    if config != checkpoint.config or CONFIG not in contents:
        contents[CONFIG] = dump_json(config)

    visible = {name for name in store.files if not name.startswith(".")} | found.keys()
    absent = visible - contents.keys() - checkpoint.shards.keys() - {RECEIPT}
    return SideFiles(contents, sorted(name for name in absent if not name.endswith(".index.json")))
