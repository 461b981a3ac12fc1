"""Prints pip constraints that hold every dependency at the floor that pyproject.toml gives it."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def floors() -> dict[str, str]:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    found = {}
    for requirement in (each for group in (project["dependencies"], *extras) for each in group):
        if not (match := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
            raise SystemExit(f"{PYPROJECT.name}: {requirement} has no floor")
        found[match[1]] = match[2]
    return found


if __name__ == "__main__":
    for name, version in floors().items():
        print(f"{name}=={version}")
