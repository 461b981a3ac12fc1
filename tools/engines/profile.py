"""Puts small models to a release of an engine, and writes its answers as its profile."""

import hashlib
import json
from functools import cache
from itertools import product
from pathlib import Path

import msgspec

from repack.checkpoint.json_file import Json
from repack.engines.chips import Chip, Feature
from repack.engines.gpus import Gpu
from repack.engines.oracle.client import Answer, Oracle, Request
from repack.engines.predict import predict
from repack.engines.profiles.profile import (
    LACKING,
    OWN_HEAD_SIZE,
    TIED,
    Observation,
    Row,
    family_key,
    family_row,
    find_profile,
    profile_path,
    recorded_numbers,
    scheme_key,
    scheme_row,
)
from repack.engines.recording import CLASS_FAULT
from repack.engines.releases import Release, recorded_releases
from repack.engines.target import Target
from repack.formats.methods.modelopt import ALGORITHMS
from repack.model.model import Model
from tests.support.families import family_config
from tests.support.synthetic import SCHEMES
from tools.engines.checkpoints import quantized, read_config, write_headers
from tools.engines.families import (
    MODEL_TYPES,
    small_config,
    with_tied_head,
    without_each_vendor_key,
)
from tools.engines.schemes import Choice, usual_schemes, variants
from tools.readers.tables import write_table

ROUND_SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "num_experts": 2,
    "num_experts_per_tok": 1,
}
"""Every kernel's tiles and every group size divide these, so that only the scheme is on trial."""

LONGEST_ERROR = 160
FAMILY_CHIPS = ("sm_90", "gfx942")
FAMILY_SCHEMES = [
    *map(
        SCHEMES.get, ("gptq", "awq", "w4a16", "ct-fp8", "ct-fp8-block", "fp8", "fp8-block", "nvfp4")
    ),
    ("modelopt", ALGORITHMS["FP8"]),
    ("modelopt", ALGORITHMS["NVFP4"]),
]


class Prober:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def observe(self, oracle: Oracle, config: Json, **options: object) -> Observation | None:
        name = hashlib.sha256(json.dumps(config).encode()).hexdigest()
        answer = oracle.ask(Request(str(write_headers(config, self._scratch / name)), **options))
        if answer.fell_short:
            print(f"fell short on {config['model_type']}: {answer.error:.200} in {answer.where}")
            return None
        # A key that a library forbids is a fault of that config, and rules of their own judge it.
        return None if "Extra inputs" in (answer.error or "") else observation(answer)

    def scheme_rows(self, oracle: Oracle, chip: Chip) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        dtypes = ("bfloat16", "float16") if chip.has(Feature.BFLOAT16) else ("float16",)
        for dtype, is_routed in product(dtypes, (False, True)):
            in_bfloat16 = rows.get(scheme_row(chip, "bfloat16", is_routed=is_routed), {})
            linear = rows.get(scheme_row(chip, dtype, is_routed=False), {})
            row = rows[scheme_row(chip, dtype, is_routed=is_routed)] = {}
            for usual in usual_schemes():
                for choice in (usual, *variants(*usual)):
                    key, config = _scheme_probe(choice, is_routed)
                    if is_routed and not (key in linear and linear[key].is_sound):
                        found = None  # its attention would be refused first
                    else:
                        found = self.observe(oracle, config, dtype=dtype)
                    if found:
                        row[key] = found
                    is_news = found and found.is_sound and found != in_bfloat16.get(key)
                    if choice == usual and not is_news:
                        break
        return rows

    def family_rows(self, oracle: Oracle, release: Release, chip: Chip) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for model_type in MODEL_TYPES:
            config = small_config(model_type)
            plain = self.observe(oracle, config)
            if not (plain and plain.is_sound):
                continue
            tried = {TIED: self.observe(oracle, with_tied_head(config))}
            if not read_config(config).architecture.has_latent_attention:
                # A loader that expects smaller heads takes a slice of the stored ones in silence.
                tried[OWN_HEAD_SIZE] = self.observe(oracle, small_config(model_type, hidden=1024))
            for key, lacking in without_each_vendor_key(config).items():
                tried[LACKING + key] = self.observe(oracle, lacking)
            for choice in FAMILY_SCHEMES:
                labelled = quantized(config, choice)
                model = read_config(labelled)
                if tp := next(
                    (tp for tp in (2, 1) if _is_expected_to_run(model, release, chip, tp)), 0
                ):
                    tried[family_key(*choice)] = self.observe(oracle, labelled, tp=tp)
            failed = {key: found for key, found in tried.items() if found and not found.is_sound}
            rows[family_row(model_type, chip.platform)] = failed
        return rows


def record_profile(release: Release, python: str, chips: list[Chip], scratch: Path) -> None:
    """Families come last, so that they hold only what the schemes do not explain."""
    prober, rows = Prober(scratch), {}
    for chip in chips:
        with Oracle(python, release.engine, chip) as oracle:
            rows |= prober.scheme_rows(oracle, chip)
    _write(release, rows)
    for chip in (chip for chip in chips if chip.name in FAMILY_CHIPS):
        with Oracle(python, release.engine, chip) as oracle:
            rows |= prober.family_rows(oracle, release, chip)
    _write(release, rows)


def _is_expected_to_run(model: Model, release: Release, chip: Chip, tp: int) -> bool:
    errors = predict(model, Target(tp, Gpu(chip.name, chip), release)).errors
    return all(error.code == CLASS_FAULT for error in errors)


def _write(release: Release, rows: dict[str, Row]) -> None:
    write_table(profile_path(release.engine, release.number), msgspec.to_builtins(rows))
    for cached in (recorded_numbers, recorded_releases, find_profile):
        cached.cache_clear()


def observation(answer: Answer) -> Observation:
    if answer.error:
        first_line = answer.error.strip().partition("\n")[0]
        return Observation(error=first_line[:LONGEST_ERROR].strip())
    if answer.unloaded:
        return Observation(unloaded=answer.unloaded[0])
    kernels = answer.kernels.get("experts") or answer.kernels.get("down", ())
    return Observation(kernel="+".join(kernels))


@cache
def _scheme_probe(choice: Choice, is_routed: bool) -> tuple[str, Json]:
    """The key is that of the scheme as `check` reads it back."""
    config = quantized(family_config("qwen3_moe" if is_routed else "qwen3", **ROUND_SIZES), choice)
    model = read_config(config)
    encoding = model.modules["model.layers.0.self_attn.o_proj"].declared
    return scheme_key(model.method.name, encoding), config
