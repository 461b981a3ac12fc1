"""Measures the comparison with the base: python -m tools.calibration.samples EXPORTS BASE

EXPORTS holds real exports of BASE, as fixtures/make_exports.py writes them. Each must get no
finding. Then modules of one of them are damaged at random, and `check` must name them.
--sibling holds exports of another training run of the same model, under the same names.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import repack
from repack.wording import layer_of, name_pattern
from tests.support.misplacing import DAMAGE, mapped, stored_parts

SIBLING_LAYERS = (1, 8)


def check(folder: Path, base: str):
    report = repack.check(folder, base=base, depth="weights")
    return report, [finding for finding in report.findings if finding.stage == "weights"]


@contextmanager
def restored(tensors) -> Iterator[None]:
    saved = [(array, array.copy()) for array in map(mapped, tensors)]
    yield
    for array, values in saved:
        array[...] = values


def outcome(findings, names: set[str], touched: set[str]) -> tuple[bool, bool, bool]:
    """Whether the damage is named, whether as an error, and whether a healthy module is too."""
    naming = [each for each in findings if names.intersection(each.modules)]
    compared = {name for each in findings if each.code.endswith("-module") for name in each.modules}
    return bool(naming), any(each.severity == "error" for each in naming), bool(compared - touched)


def damage_modules(folder: Path, base: str, damage, count: int, draw) -> list:
    """One module in each of `count` layers. Each has a partner in a layer of its own."""
    modules = {name: m for name, m in repack.load(folder).modules.items() if layer_of(name)}
    layers = draw.permutation(sorted(set(map(layer_of, modules))))[: 2 * count].reshape(-1, 2)
    partners = {}
    for own, other in layers:
        name = draw.choice([n for n in modules if layer_of(n) == own])
        alike = (n for n in modules if name_pattern(n) == name_pattern(name))
        partners[name] = next(n for n in alike if layer_of(n) == other)
    touched = {*partners, *partners.values()}
    with restored(part for name in touched for part in modules[name].parts.values()):
        for name, other in partners.items():
            damage(stored_parts(modules[name]), modules[name], stored_parts(modules[other]), draw)
        _, findings = check(folder, base)
    results, damaged_layers = [], {*map(layer_of, partners)}
    for name in partners:
        # A healthy module in a layer with no damage counts against every placement.
        elsewhere = (n for n in modules if layer_of(n) in damaged_layers - {layer_of(name)})
        results.append(outcome(findings, {name}, {*touched, *elsewhere}))
        if not results[-1][0]:
            print(f"missed: {damage.__name__} of {name} in {folder.name}", flush=True)
    return results


def take_layers(folder: Path, base: str, sibling: Path, count: int, draw):
    ours, theirs = repack.load(folder), repack.load(sibling).checkpoint.tensors
    layers = draw.permutation(sorted(set(map(layer_of, ours.modules)) - {""}))[:count].tolist()
    tensors = {n: t for n, t in ours.checkpoint.tensors.items() if layer_of(n) in layers}
    with restored(tensors.values()):
        for name, tensor in tensors.items():
            mapped(tensor)[...] = theirs[name].array()
        _, findings = check(folder, base)
    touched = {name for name in (*ours.modules, *ours.tensors) if layer_of(name) in layers}
    each = [
        outcome(findings, {n for n in touched if layer_of(n) == layer}, touched) for layer in layers
    ]
    return np.all(each, axis=0)


def taking_from(sibling: Path):
    modules = repack.load(sibling).modules

    def take_from_sibling(parts, module, other, draw):
        for suffix, tensor in modules[module.name].parts.items():
            parts[suffix][...] = tensor.array()

    return take_from_sibling


def print_row(label: str, results: list) -> None:
    counts = " | ".join(map(str, np.sum(results, axis=0)))
    print(f"| {label} | {len(results)} | {counts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", type=Path)
    parser.add_argument("base")
    parser.add_argument("--placements", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=1, help="placements in each check")
    parser.add_argument("--sibling", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    base, draw = arguments.base, np.random.default_rng(arguments.seed)

    def place(folders: list[Path], damage, placements: int) -> list:
        checks = range(-(-placements // arguments.at_once))
        in_turn = (folders[number % len(folders)] for number in checks)
        return [
            r for f in in_turn for r in damage_modules(f, base, damage, arguments.at_once, draw)
        ]

    with tempfile.TemporaryDirectory() as scratch:
        copies = []
        print("| Export | Modules compared | Median error | Findings |\n|---|---|---|---|")
        for export in sorted(arguments.exports.glob("[!.]*")):
            report, findings = check(export, base)
            compared, error = len(report.comparison.errors), report.comparison.typical_error
            codes = ", ".join(finding.code for finding in findings) or "none"
            print(f"| {export.name} | {compared} | {error or 0:.1%} | {codes} |", flush=True)
            if compared:
                copies.append(shutil.copytree(export, Path(scratch, export.name)))
        print("\n| Damage | Placements | Named | As an error | With a healthy module too |")
        print("|---|---|---|---|---|")
        for label, damage in DAMAGE.items():
            print_row(label, place(copies, damage, arguments.placements))
        for sibling in sorted(arguments.sibling.glob("[!.]*")) if arguments.sibling else ():
            copy, label = Path(scratch, sibling.name), f"of a sibling run, in {sibling.name}"
            results = place([copy], taking_from(sibling), arguments.placements // 2)
            print_row(f"a module {label}", results)
            counts = SIBLING_LAYERS * max(arguments.placements // 50, 1)
            print_row(
                f"layers {label}", [take_layers(copy, base, sibling, n, draw) for n in counts]
            )


if __name__ == "__main__":
    main()
