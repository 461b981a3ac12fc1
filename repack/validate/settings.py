"""Needs that give a quantization config the settings that its method asks for."""

from repack.checkpoint.json_file import Json
from repack.model.model import Model
from repack.model.needs import EditJson
from repack.validate.edits import edit_quantization


def set_quantization(model: Model, settings: Json) -> tuple[EditJson, ...]:
    return tuple(
        edit for key, value in settings.items() for edit in edit_quantization(model, (key,), value)
    )
