"""`quant_method: mxfp4`, as gpt-oss has it: routed experts in MXFP4, and all else in floats."""

from collections.abc import Mapping, Sequence

import msgspec

from repack.checkpoint.json_file import Json
from repack.errors import UnsupportedError
from repack.formats.methods.method import KEY, Method, ModuleClass, parse_settings
from repack.formats.methods.patterns import Globs
from repack.formats.spec import DENSE, MXFP4, Encoding, Scheme

_EXPERTS = Encoding("mxfp4-blocks", MXFP4)


class _Settings(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


class Mxfp4Method(Method):
    name = "mxfp4"
    aliases = ("gpt_oss_mxfp4",)
    formats = ("mxfp4-blocks",)
    ignore_keys = ("modules_to_not_convert",)
    lasting_keys = ignore_keys
    has_one_scheme = True

    def __init__(self, raw: Json, origin: str = KEY) -> None:
        super().__init__(raw, origin)
        self._ignored = Globs(parse_settings(raw, _Settings).modules_to_not_convert or [])

    def encoding_of(self, names: Sequence[str], module_class: ModuleClass) -> Encoding:
        is_converted = ".experts." in names[0] and self._ignored.first_match(names) is None
        return _EXPERTS if is_converted else DENSE

    def entry_covers(self, entry: str, name: str) -> bool:
        return Globs([entry]).first_match([name]) is not None

    @classmethod
    def describe(cls, linears: Mapping[str, Encoding], kv_scheme: Scheme | None) -> Json:
        if kv_scheme or any(
            encoding != (_EXPERTS if ".experts." in name else DENSE)
            for name, encoding in linears.items()
        ):
            raise UnsupportedError("quant_method mxfp4 quantizes all routed experts, and no more")
        return {"quant_method": cls.name}
