"""Makes an environment in which the oracle runs one release of an engine.

It borrows torch and most other packages from a base environment, which oracle-requirements.txt
describes. The engine goes in without its GPU code, and with the libraries that it pins.
"""

import re
import shutil
import subprocess
import tempfile
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

from repack.engines.oracle.release import installed_release
from repack.engines.oracle.vllm_host import op_schemas
from repack.engines.releases import Release

AS_PINNED = re.compile(r"(transformers|compressed.tensors|tokenizers)\b")
EXTRAS = "dill diskcache gguf openai-harmony orjson scipy sentencepiece setproctitle xxhash"
"""What some release imports, and the base environment lacks."""

WITHOUT_DEPENDENCIES = re.compile(r"humming.kernels\b")
COMPILED = re.compile(r"\.(so(\.\d+)*|a|cubin)$|/vllm-rs$")
SGLANG_KERNEL = "sglang-kernel==0.4.10"
"""Of which only the table of scalar types is imported."""

SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


def pip(python: Path, *arguments: object) -> None:
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    subprocess.run(list(map(str, command)), check=True)


def site_of(python: Path | str) -> Path:
    return Path(subprocess.check_output([python, "-c", SITE], text=True).strip())


def unpack(python: Path, package: str) -> list[str]:
    """Install the Python of a package, and of its libraries the op schemas. Returns its needs."""
    site = site_of(python)
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", "--dest", scratch]
        pip(python, "download", *options, package)
        with ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = wheel.namelist()
            wheel.extractall(site, [name for name in names if not COMPILED.search(name)])
            for name in filter(re.compile(r"vllm/_(moe_)?C[._][\w.]*so").fullmatch, names):
                schemas = sorted(op_schemas(wheel.read(name)))
                (site / name).write_bytes(b"\0".join([b"", *schemas, b""]))
            metadata = wheel.read(next(name for name in names if name.endswith("-info/METADATA")))
    needs = message_from_bytes(metadata).get_all("Requires-Dist", [])
    return [re.sub(r"\[.*?\]", "", need) for need in needs if "extra ==" not in need]


def python_of(release: Release, base_python: str, environments: Path) -> str:
    """The base's own Python, if it has the release. An environment that is there is kept."""
    if installed_release(base_python, None) == release:
        return base_python
    folder = environments.absolute() / f"{release.engine}-{release.number}"
    return str(_make_environment(base_python, f"{release.engine}=={release.number}", folder))


def _make_environment(base_python: str, release: str, folder: Path) -> Path:
    python, done = folder / "bin/python", folder / "installed"
    if done.exists():
        return python
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([base_python, "-m", "venv", "--without-pip", folder], check=True)
    (site_of(python) / "base.pth").write_text(f"{site_of(base_python)}\n")
    needs = unpack(python, release)
    if release.startswith("sglang"):
        unpack(python, SGLANG_KERNEL)
    pinned = [need for need in needs if AS_PINNED.match(need)]
    pip(python, "install", "--no-compile", "--no-warn-conflicts", *pinned, *EXTRAS.split())
    for need in filter(WITHOUT_DEPENDENCIES.match, needs):
        pip(python, "install", "--no-compile", "--no-deps", need)
    done.touch()
    return python
