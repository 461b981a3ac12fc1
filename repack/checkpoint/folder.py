"""Which of a folder's files may be copied or published."""

import os
from pathlib import Path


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
    return target.parent.name.endswith("blobs")
