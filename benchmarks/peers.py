"""Conversions by compressed-tensors' own converter: peers.py awq|fp8 FOLDER OUT."""

import sys

from compressed_tensors.entrypoints import convert

if __name__ == "__main__":
    kind, folder, out = sys.argv[1:]
    if kind == "awq":
        converter = convert.AutoAWQConverter.from_pretrained(folder)
    else:
        converter = convert.FP8BlockDequantizer(targets=["re:.*_proj$"])
    convert.convert_checkpoint(folder, out, converter)
