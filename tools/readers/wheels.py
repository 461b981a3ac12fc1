"""Fetches published releases, and keeps them for the next run."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

LARGEST_FILE = 16 << 20


def sources(package: str, version: str, cache: Path) -> Path:
    """A folder for `PYTHONPATH` that holds the release, less its GPU libraries."""
    folder = cache / f"{package}-{version}"
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        options = ["--quiet", "--no-deps", "--no-cache-dir", "--only-binary", ":all:"]
        download = [sys.executable, "-m", "pip", "download", *options, "--dest", scratch]
        subprocess.run([*download, f"{package}=={version}"], check=True)
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(unpacked, [f for f in wheel.infolist() if f.file_size < LARGEST_FILE])
        unpacked.rename(folder)
    return folder
