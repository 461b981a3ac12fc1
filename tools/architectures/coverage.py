"""Prints docs/coverage.md: what the table of architectures holds."""

import textwrap
from collections import defaultdict

from repack.model.catalog import MODEL_CLASSES

SECTIONS = {
    "heads": "Judged, and `fix` can pad MLPs, experts and attention heads",
    "widths": "Judged, and `fix` can pad MLPs and experts",
    "judged": "Judged, with no padding",
    "refused": "Refused by vLLM",
    "unbuilt": "Tensors checked, and otherwise `incomplete`",
}


def section_of(entry):
    if entry.failure:
        return "refused" if entry.is_refused else "unbuilt"
    return "heads" if "heads" in entry.padding.values() else "widths" if entry.padding else "judged"


def coverage():
    types = defaultdict(list)
    for model_type, (entry, *_) in MODEL_CLASSES.items():
        types[section_of(entry)].append(f"`{model_type}`")
    paragraphs = [
        "# Covered architectures",
        "Each `model_type` in the table. `make architectures` writes this page, and "
        "[Architectures](architectures.md) explains it.",
    ]
    for key, title in SECTIONS.items():
        paragraphs += [f"## {title} ({len(types[key])})", ", ".join(types[key])]
    return "\n\n".join(textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)


if __name__ == "__main__":
    print(coverage())
