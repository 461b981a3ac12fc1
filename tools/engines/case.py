"""A model and a target, to put to an engine and to `check` alike."""

import hashlib
from pathlib import Path

import msgspec

from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json, dump_json
from repack.engines.oracle.client import Request
from repack.engines.releases import Release
from tools.engines.checkpoints import write_headers
from tools.engines.producers import write_export


class Case(Request, frozen=True, omit_defaults=True, kw_only=True):
    """The model is a producer's export, or is made from `config`. It has no path until asked."""

    path: str = ""
    chip: str
    cuda_toolkit: bool = False
    export: str = ""
    config: Json = msgspec.field(default_factory=dict)
    has_tensors: bool = True

    def write(self, scratch: Path) -> Path:
        """The model's folder. One that is there is kept."""
        model = msgspec.json.encode([self.export, self.config, self.has_tensors])
        folder = scratch / hashlib.sha256(model).hexdigest()
        if folder.exists():
            return folder
        if self.export:
            write_export(self.export, folder)
        elif self.has_tensors:
            write_headers(self.config, folder)
        else:
            folder.mkdir(parents=True)
            (folder / CONFIG).write_bytes(dump_json(self.config))
        return folder

    def request(self, scratch: Path) -> Request:
        placed = msgspec.structs.replace(self, path=str(self.write(scratch)))
        return Request(*(getattr(placed, field) for field in Request.__struct_fields__))

    def target_options(self, release: Release) -> dict[str, object]:
        keys = "tp", "dtype", "quantization", "expert_parallel", "cuda_toolkit"
        options = {key: getattr(self, key) for key in keys}
        return options | {"gpu": self.chip, "engine": release.requirement}
