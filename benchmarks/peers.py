"""The usual ways to do repack's jobs: peers.py scan FOLDER, or peers.py convert FOLDER OUT."""

import sys
from pathlib import Path


def scan(folder: str) -> None:
    """Look for values that are not finite, with safetensors and torch."""
    import safetensors
    import torch

    for path in sorted(Path(folder).glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                tensor = file.get_tensor(name)
                if tensor.is_floating_point():
                    values = tensor.float() if tensor.itemsize == 1 else tensor
                    assert torch.isfinite(values).all(), name


def convert(folder: str, out: str) -> None:
    """AWQ to compressed-tensors, with that library's own converter."""
    from compressed_tensors.entrypoints.convert import AutoAWQConverter, convert_checkpoint

    convert_checkpoint(folder, out, AutoAWQConverter.from_pretrained(folder))


if __name__ == "__main__":
    {"scan": scan, "convert": convert}[sys.argv[1]](*sys.argv[2:])
