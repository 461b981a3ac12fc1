"""An option as a recipe for llm-compressor."""

from pathlib import Path

import yaml

from repack.advice.options import Option
from repack.errors import OutputError


def write_recipe(option: Option, path: Path) -> None:
    """An existing file is never overwritten."""
    candidate = option.candidate
    settings = {
        "config_groups": {"group_0": candidate.group},
        "ignore": option.model.method.raw["ignore"],
    }
    if candidate.modifier == "GPTQModifier":
        settings["actorder"] = None  # releases disagree on what its default means
    data = "It needs calibration data." if candidate.needs_data else "It needs no calibration data."
    recipe = {"quant_stage": {"quant_modifiers": {candidate.modifier: settings}}}
    try:
        with path.open("x") as file:
            file.write(f"# {candidate.name}. {data}\n{yaml.safe_dump(recipe, sort_keys=False)}")
    except OSError as error:
        raise OutputError(f"{path}: {error.strerror}") from None
