"""Writes the tables of vLLM's releases, and of the libraries that they pin.

    python -m tools.readers.releases CACHE

It downloads one wheel of each release below, about 15 GB in all, and keeps their Python sources
in CACHE. vLLM is read with `ast`, as old releases no longer import. The libraries are run.
"""

import ast
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

from repack.engines.readers.tables import ARGUMENTS, PRESETS, REGISTRIES
from repack.engines.releases import VLLM
from repack.model.config_classes import KNOWN_NAMES
from tools.readers.tables import Json, write_table
from tools.readers.wheels import sources

RELEASES = """
    0.5.0 0.5.1 0.5.4 0.6.1 0.6.3 0.6.6 0.7.1 0.7.3 0.8.1 0.8.5 0.9.0 0.9.2 0.10.0 0.10.2 0.11.0
    0.11.2 0.12.0 0.13.0 0.14.0 0.15.1 0.16.0 0.17.0 0.18.1 0.19.1 0.20.0 0.21.0 0.22.1 0.23.0
    0.24.0 0.25.1 0.26.0 0.27.1 0.28.0 0.29.0 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0 0.36.0
""".split()  # noqa: SIM905
LAST_TRANSFORMERS_4 = {
    "transformers": "4.57.6",
    "huggingface_hub": "0.36.0",
    "tokenizers": "0.22.1",
}

_NOT_REGISTERED = re.compile("PREVIOUSLY|OOT|ROCM")
_CLAIM = re.compile(r"quant_method\b[^=\n]* == '([\w-]+)'")
_EMBEDDING = re.compile(
    r"( +)self.embed_tokens = VocabParallelEmbedding\((.*\)$|[\s\S]*?\n\1\))", re.M
)
_ONLY_ACTIVATION = re.compile(
    r'if (?:not \()?(?:config\.)?hidden_act(?:ivation)? [!=]= "(\w+)"\)?:\s+raise'
)


def registry(root: Path) -> Json:
    package = root / "vllm"
    models = package / "model_executor/models"
    listing = (
        models / "registry.py" if (models / "registry.py").exists() else models / "__init__.py"
    )
    modules = dict(architectures(listing))
    quantization = assignments(package / "model_executor/layers/quantization/__init__.py")
    methods = names(quantization.get("QuantizationMethods") or quantization["QUANTIZATION_METHODS"])
    deprecated = names(quantization.get("DEPRECATED_QUANTIZATION_METHODS", ast.List([])))
    settings = "".join(path.read_text() for path in sorted(package.glob("config*/*.py")))
    settings += "".join(path.read_text() for path in package.glob("config.py"))
    configs = assignments(package / "transformers_utils/config.py")["_CONFIG_REGISTRY"]
    pin = requirement(root, "compressed-tensors")
    return {
        "architectures": sorted(modules),
        "suffixes": re.findall(r'\("(\w+)", \("(?:generate|pooling)", "\w+"\)\)', settings),
        "has_transformers_backend": (models / "transformers").is_dir()
        or (models / "transformers.py").exists(),
        "model_types": sorted(names(configs)),
        "activations": read_classes(models, modules, only_activation),
        "embeddings": read_classes(models, modules, embedding_match),
        "rope_types": rope_types(package / "model_executor/layers"),
        "methods": sorted((methods | claimed_methods(package)) - deprecated),
        "transformers": 5 if re.search(r"[>!]=5", requirement(root, "transformers")) else 4,
        "compressed_tensors": re.search(r"\d[\d.]+", pin)[0] if pin else None,
    }


def assignments(path: Path) -> dict[str, ast.expr]:
    found = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = node.value
    return found


def names(node: ast.expr) -> set[str]:
    """The keys of a dict or a call, or the texts in a list or a `Literal`."""
    if isinstance(node, ast.Call):
        spread = (names(keyword.value) for keyword in node.keywords if not keyword.arg)
        return {keyword.arg for keyword in node.keywords if keyword.arg}.union(*spread)
    parts = filter(None, node.keys) if isinstance(node, ast.Dict) else ast.walk(node)
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def claimed_methods(package: Path) -> set[str]:
    """The names that a config class takes over from another method, as `inc` does `auto-round`."""
    claimed = set()
    for path in package.glob("model_executor/layers/quantization/**/*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "def override_quant" in text else ():
            if isinstance(node, ast.FunctionDef) and node.name == "override_quantization_method":
                claimed.update(_CLAIM.findall(ast.unparse(node)))
    return claimed


def architectures(listing: Path) -> Iterator[tuple[str, str]]:
    """Each with the module of its class."""
    for name, table in assignments(listing).items():
        if name.endswith("_MODELS") and not _NOT_REGISTERED.search(name):
            for key, value in zip(
                getattr(table, "keys", ()), getattr(table, "values", ()), strict=True
            ):
                if isinstance(key, ast.Constant):
                    yield key.value, value.elts[0].value


def read_classes(models: Path, modules: dict[str, str], read: Callable[[str], set[str]]) -> Json:
    """What `read` finds in the source of each architecture, where it finds just one answer."""
    paths = {name: models / f"{module}.py" for name, module in sorted(modules.items())}
    found = {name: read(path.read_text()) for name, path in paths.items() if path.exists()}
    return {name: answers.pop() for name, answers in found.items() if len(answers) == 1}


def only_activation(source: str) -> set[str]:
    return {*_ONLY_ACTIVATION.findall(source)}


def embedding_match(source: str) -> set[str]:
    return {
        "never" if "quant_config" not in call else "by name" if "prefix" in call else "by class"
        for _, call in _EMBEDDING.findall(source)
    }


def rope_types(layers: Path) -> list[str]:
    path = next(
        p
        for p in (layers / "rotary_embedding/__init__.py", layers / "rotary_embedding.py")
        if p.exists()
    )
    tests = (
        node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)
    )
    compared = (test.comparators[0] for test in tests if ast.unparse(test.left) == "scaling_type")
    return sorted(set().union(*map(names, compared)))


def requirement(root: Path, package: str) -> str:
    metadata = next(root.glob("vllm-*.dist-info/METADATA")).read_text()
    match = re.search(rf"^Requires-Dist: {package}\b(.*)", metadata, re.MULTILINE)
    return match[1] if match else ""


def ask(script: str, *arguments: Path, path: tuple[Path, ...] = ()) -> Json:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*path, Path.cwd()]))
    command = [sys.executable, "-m", f"tools.readers.{script}", *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def presets() -> Json:
    """The named schemes of the compressed-tensors that is installed."""
    return {
        name: {
            key: scheme.model_dump(mode="json", include=scheme.model_fields_set - {"observer"})
            for key, scheme in preset.items()
            if isinstance(scheme, QuantizationArgs)
        }
        for name, preset in PRESET_SCHEMES.items()
    }


def main(cache: Path) -> None:
    registries = {release: registry(sources("vllm", release, cache)) for release in RELEASES}
    write_table(REGISTRIES[VLLM].path, registries)

    older = tuple(sources(*pin, cache) for pin in LAST_TRANSFORMERS_4.items())
    write_table(KNOWN_NAMES.path, {"4": ask("known_names", path=older), "5": ask("known_names")})

    pins = [row["compressed_tensors"] for row in registries.values() if row["compressed_tensors"]]
    folders = {pin: sources("compressed-tensors", pin, cache) for pin in pins}
    write_table(ARGUMENTS.path, {pin: ask("arguments", folder) for pin, folder in folders.items()})
    write_table(PRESETS.path, presets())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
