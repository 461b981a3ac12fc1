"""Looks at the files of a checkpoint folder, and damages one bit."""

import hashlib
import json


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def fingerprint(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def producers_hashes(fixture):
    modules = json.loads((fixture / "expected.json").read_bytes())["modules"]
    return {name: entry["sha256"] for name, entry in modules.items()}


def weight_hash(weight):
    """As expected.json has it. Adding 0 turns -0 into 0."""
    return hashlib.sha256((weight + 0.0).tobytes()).hexdigest()


def flip_bit(tensor, byte, bit=0):
    """Damage a tensor of a loaded model, in its file."""
    with tensor.file.path.open("r+b") as file:
        file.seek(tensor.offset + byte % tensor.nbytes)
        value = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([value ^ 1 << bit]))
