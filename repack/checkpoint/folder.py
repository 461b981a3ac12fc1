"""Which of a folder's files may be copied or published."""

import os
import re
from pathlib import Path

_HASH = re.compile(r"[0-9a-f]{40,64}")


def shareable_files(folder: Path) -> dict[str, Path]:
    """Every file below `folder` by relative name, but for hidden ones and strays behind links."""
    root = folder.resolve()
    files = {}
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.is_file() and _leads_to_model_file(path, root):
                files[path.relative_to(folder).as_posix()] = path
    return dict(sorted(files.items()))


def _leads_to_model_file(path: Path, root: Path) -> bool:
    """A link in an untrusted checkpoint could point at a private key."""
    target = path.resolve()
    if target.is_relative_to(root):
        return not any(part.startswith(".") for part in target.relative_to(root).parts)
    # The Hub's cache names each blob after its hash.
    return _HASH.fullmatch(target.name) is not None and any("blobs" in p for p in target.parts)
