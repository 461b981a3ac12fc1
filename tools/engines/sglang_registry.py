"""Prints what the installed SGLang registers. It runs under SGLang's Python."""

import json
import re
import sys
from importlib.metadata import version
from pathlib import Path

from repack.engines.oracle.sglang_host import pretend

ENTRY_CLASSES = re.compile(r"^EntryClass = (\[[^]]*]|\w+)", re.MULTILINE)
ONLY_ACTIVATION = re.compile(r'if (?:config\.)?hidden_act != "(\w+)":\s+raise')


def registry() -> dict[str, object]:
    """Classes are read from their source, as many import packages that only a GPU host has."""
    from sglang.srt.hf_transformers.common import _CONFIG_REGISTRY
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.layers.rotary_embedding import factory

    paths = sorted(Path(factory.__file__).parents[2].glob("models/**/*.py"))
    sources = {
        name: text
        for text in map(Path.read_text, paths)
        for listed in ENTRY_CLASSES.findall(text)
        for name in re.findall(r"\w+", re.sub("#.*", "", listed))
    }
    activations = {name: {*ONLY_ACTIVATION.findall(text)} for name, text in sources.items()}
    rope_types = re.findall(r'scaling_type == "(\w+)"', Path(factory.__file__).read_text())
    return {
        "architectures": sorted(sources),
        "suffixes": [],
        "has_transformers_backend": True,
        "model_types": sorted(_CONFIG_REGISTRY),
        "activations": {name: each.pop() for name, each in activations.items() if len(each) == 1},
        "embeddings": {},
        "rope_types": sorted({*rope_types}),
        # A GPTQ config is taken over by gptq_marlin.
        "methods": sorted({name.removesuffix("_marlin") for name in QUANTIZATION_METHODS}),
        "transformers": int(version("transformers").partition(".")[0]),
        "compressed_tensors": version("compressed-tensors"),
    }


if __name__ == "__main__":
    pretend("sm_90", 90, has_toolkit=True)
    Path(sys.argv[1]).write_text(json.dumps(registry()))
