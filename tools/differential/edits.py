"""Slips that people and tools make in a checkpoint's configs, side files and folder."""

import codecs
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from tests.support import folders
from tools.differential.samples import OPTIONAL_FILES, OPTIONAL_SETTINGS, TEMPLATE, WORDS

CONFIG = "config.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


class Edit(NamedTuple):
    file: str
    description: str


def edit_at_random(folder: Path, random: Random) -> Edit:
    kinds: dict[Callable[[Path, Random], Edit], int] = {
        _change_config: 45,
        _change_side_file: 15,
        _add_setting: 18,
        _damage_file: 10,
        _add_file: 6,
        _change_template: 3,
        _add_weights: 3,
    }
    [kind] = random.choices(list(kinds), list(kinds.values()))
    return kind(folder, random)


def _change_config(folder: Path, random: Random) -> Edit:
    return _change_value(folder / CONFIG, random)


def _change_side_file(folder: Path, random: Random) -> Edit:
    others = sorted(path for path in folder.glob("*.json") if path.name != CONFIG)
    return _change_value(random.choice(others), random)


def _change_value(file: Path, random: Random) -> Edit:
    document = json.loads(file.read_bytes())
    *parents, key = random.choice(list(_places(document, random)))
    holder = document
    for parent in parents:
        holder = holder[parent]
    place = ".".join(map(str, [*parents, key]))
    if random.random() < 0.15:
        del holder[key]
        description = f"delete {place}"
    else:
        holder[key] = random.choice(_slips(holder[key], random))
        description = f"{place} = {json.dumps(holder[key]):.120}"
    file.write_text(json.dumps(document, indent=2))
    return Edit(file.name, description)


def _places(value: Any, random: Random) -> Iterator[tuple[str | int, ...]]:
    """A list or a vocabulary counts as one of its entries, lest it crowd out the rest."""
    if not isinstance(value, dict | list) or not value:
        return
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    is_uniform = isinstance(value, list) or len({type(value[key]) for key in keys}) == 1
    for key in [random.choice(keys)] if is_uniform else keys:
        yield (key,)
        yield from ((key, *rest) for rest in _places(value[key], random))


def _slips(value: Any, random: Random) -> list[Any]:
    other_type = [None, random.choice([[], {}, [value], "", True, 1])]
    if isinstance(value, bool):
        return [not value, not value, str(value).lower(), int(value), *other_type]
    if isinstance(value, int):
        sizes = [value * 2, value // 2, value + 1, 0, -1]
        return [*sizes, str(value), float(value), *other_type]
    if isinstance(value, float):
        return [value * 2, 0.0, -value, str(value), int(value), *other_type]
    if isinstance(value, str):
        related = [word for words in WORDS if value in words for word in words]
        return [value.upper(), value[:-1], f"{value}2", *related, *other_type]
    if isinstance(value, list):
        return [value[:-1], value + value[-1:], *value[:1], *other_type]
    if isinstance(value, dict):
        return [{}, json.dumps(value), value | {"comment": "edited"}, *other_type]
    return [0, 1, 128, False, True, "none", "", [], {}]


def _add_setting(folder: Path, random: Random) -> Edit:
    choices = [(file, key) for file, settings in OPTIONAL_SETTINGS.items() for key in settings]
    file, key = random.choice([choice for choice in choices if (folder / choice[0]).exists()])
    document = json.loads((folder / file).read_bytes())
    value = _perhaps_slipped(OPTIONAL_SETTINGS[file][key], random)
    document.get("text_config", document)[key] = value
    (folder / file).write_text(json.dumps(document, indent=2))
    return Edit(file, f"add {key} = {json.dumps(value):.160}")


def _perhaps_slipped(values: tuple[Any, ...], random: Random) -> Any:
    value = random.choice(values)
    if random.random() < 0.5:
        return value
    if isinstance(value, dict) and value and random.random() < 0.7:
        key = random.choice(list(value))
        return value | {key: _perhaps_slipped((value[key],), random)}
    return random.choice(_slips(value, random))


def _damage_file(folder: Path, random: Random) -> Edit:
    file = random.choice(sorted(folder.iterdir()))
    content = file.read_bytes()
    contents = {
        "empty": b"",
        "cut short": content[: random.randrange(len(content))],
        "add a byte order mark": codecs.BOM_UTF8 + content,
        "append to": content + b"\n}",
        "put a pointer in": LFS_POINTER,
        "put a list in": b"[]",
        "put an empty object in": b"{}",
        "add a cp1252 byte to": content.replace(b'"', b'"\xe9', 1),
    }
    moves = {
        "delete": file.unlink,
        "rename": lambda: file.rename(file.with_name(f"{file.stem} (1){file.suffix}")),
        "capitalise": lambda: file.rename(file.with_name(file.name.capitalize())),
        "duplicate": lambda: shutil.copy(file, file.with_name(f"{file.stem} (1){file.suffix}")),
        "leave a dead link for": lambda: (file.unlink(), file.symlink_to("gone")),
        "put a folder in place of": lambda: (file.unlink(), file.mkdir()),
    }
    action = random.choice([*contents, *moves])
    if action in contents:
        file.write_bytes(contents[action])
    else:
        moves[action]()
    return Edit(file.name, f"{action} the file")


def _add_file(folder: Path, random: Random) -> Edit:
    name = random.choice(list(OPTIONAL_FILES))
    text = json.dumps(_perhaps_slipped(OPTIONAL_FILES[name], random))
    (folder / name).write_text(text)
    return Edit(name, f"write {text:.160}")


def _change_template(folder: Path, random: Random) -> Edit:
    start = random.randrange(len(TEMPLATE))
    end = start + random.choice([0, 1, 1, 2, 8, len(TEMPLATE)])
    (folder / "chat_template.jinja").write_text(TEMPLATE[:start] + TEMPLATE[end:])
    return Edit("chat_template.jinja", f"leave out {TEMPLATE[start:end]!r:.40} at {start}")


def _add_weights(folder: Path, random: Random) -> Edit:
    additions = (folders.add_adapter, folders.add_apple_double, folders.add_mistral_copy)
    if random.random() < 0.5:
        (addition := random.choice(additions))(folder)
        return Edit("", addition.__name__)
    stem = random.choice(["mtp", "old/model", ".cache/model", "consolidated", "optimizer"])
    folders.add_weights(folder, f"{stem}.safetensors", tensor := random.choice(["w", "mtp.fc"]))
    return Edit(f"{stem}.safetensors", f"add the file, with {tensor}")
