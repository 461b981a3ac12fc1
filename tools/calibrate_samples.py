"""Prints the tables of docs/base.md: python -m tools.calibrate_samples EXPORTS BASE

EXPORTS holds real exports of BASE, as fixtures/make_exports.py writes them. Each must get no
finding. Then one module of one of them is damaged at random, and `check` must name it.
--sibling holds exports of another training run of the same model, under the same names.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import repack
from repack.wording import layer_of, name_pattern
from tests.support.misplacing import DAMAGE, stored_parts


def check(folder: Path, base: str):
    report = repack.check(folder, base=base, depth="weights")
    return report, [finding for finding in report.findings if finding.stage == "weights"]


def place(folder: Path, base: str, damage, draw) -> tuple[bool, bool, bool]:
    """Whether the damaged module is named, whether it fails, and whether a healthy one is named."""
    modules = {name: m for name, m in repack.load(folder).modules.items() if layer_of(name)}
    name = draw.choice(list(modules))
    other = draw.choice([n for n in modules if n != name and name_pattern(n) == name_pattern(name)])
    parts, other_parts = stored_parts(modules[name]), stored_parts(modules[other])
    saved = [(array, array.copy()) for array in (*parts.values(), *other_parts.values())]
    damage(parts, modules[name], other_parts, draw)
    _, findings = check(folder, base)
    for array, values in saved:
        array[...] = values
    is_named = any(name in each.modules for each in findings)
    if not is_named:
        print(f"missed: {damage.__name__} of {name} in {folder.name}", flush=True)
    fails = any(name in each.modules for each in findings if each.severity == "error")
    compared = (each for each in findings if each.code.endswith("-module"))
    return is_named, fails, any({*each.modules} - {name, other} for each in compared)


def taking_from(folder: Path):
    modules = repack.load(folder).modules

    def take_from_sibling(parts, module, other, draw):
        for suffix, tensor in modules[module.name].parts.items():
            parts[suffix][...] = tensor.array()

    return take_from_sibling


def print_row(label: str, results: list[tuple[bool, bool, bool]]) -> None:
    counts = " | ".join(map(str, np.sum(results, axis=0)))
    print(f"| {label} | {len(results)} | {counts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", type=Path)
    parser.add_argument("base")
    parser.add_argument("--placements", type=int, default=100)
    parser.add_argument("--sibling", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        copies = []
        print("| Export | Modules compared | Median error | Findings |\n|---|---|---|---|")
        for export in sorted(arguments.exports.glob("[!.]*")):
            report, findings = check(export, arguments.base)
            compared, error = len(report.comparison.errors), report.comparison.typical_error
            codes = ", ".join(finding.code for finding in findings) or "none"
            print(f"| {export.name} | {compared} | {error or 0:.1%} | {codes} |", flush=True)
            if compared:
                copies.append(shutil.copytree(export, Path(scratch, export.name)))
        print(
            "\n| Damage | Placements | Named | Failed | With a healthy one |\n|---|---|---|---|---|"
        )
        for label, damage in DAMAGE.items():
            folders = (copies[n % len(copies)] for n in range(arguments.placements))
            print_row(label, [place(each, arguments.base, damage, draw) for each in folders])
        for sibling in sorted(arguments.sibling.glob("[!.]*")) if arguments.sibling else ():
            trial = Path(scratch, sibling.name), arguments.base, taking_from(sibling), draw
            results = [place(*trial) for _ in range(arguments.placements // 3)]
            print_row(f"from a sibling run, in {sibling.name}", results)


if __name__ == "__main__":
    main()
