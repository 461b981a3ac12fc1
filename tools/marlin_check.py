"""Run fixed checkpoints' rank slices through vLLM's real Marlin kernel. It needs a GPU.

    python -m tools.marlin_check PATH/_C_stable_libtorch.abi3.so

The library comes from the wheel of vLLM 0.25.1, and loads into torch 2.11 on its own. Each rank
computes down(up(x)) and o(v(x)) from the written tensors. The sum over ranks is compared with the
same products of the source's decoded weights, in float64.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import repack
from benchmarks.models import GEOMETRIES, write_layers
from tools.agreement import FIXTURES

TOLERANCE = 2e-3  # two float16 products in a row
LAYER = "model.layers.0."
UINT4, UINT4_BIASED = 4 << 8 | 1 << 50, 4 << 8 | 8 << 17 | 1 << 50  # vLLM's ScalarType ids
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
MARLIN_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]
CASES = [
    ("72B-wide", "gptq", (2, 4, 8)),
    ("72B-wide", "awq", (2, 4, 8)),
    ("72B-wide", "w4a16", (8,)),
    ("7B-wide", "gptq", (8,)),
    ("7B-wide", "awq", (8,)),
    ("ct2024-marlin24-w4-g128", None, (2,)),
]


def nibbles(words: torch.Tensor) -> torch.Tensor:
    return words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15


def packed(fields: torch.Tensor) -> torch.Tensor:
    return (fields << torch.arange(0, 32, 4, device=fields.device)).sum(-1).int()


def interleaved(grid: torch.Tensor) -> torch.Tensor:
    """Marlin wants each run of 64 outputs transposed as an 8 by 8 square."""
    return grid.reshape(-1, 8, 8).transpose(1, 2).reshape(grid.shape).contiguous()


def marlin(tensors: dict, module: str, x: torch.Tensor, outputs: slice, inputs: slice):
    """The product of `x` with a slice of a module, cut as vLLM's loader cuts it."""
    stored = {k.rpartition(".")[2]: t for k, t in tensors.items() if k.startswith(LAYER + module)}
    is_awq = "qweight" in stored and "g_idx" not in stored
    scales = stored["scales"] if "scales" in stored else stored["weight_scale"].T
    words = stored["qweight"] if "qweight" in stored else stored["weight_packed"].T
    size = (len(words) if is_awq else 8 * len(words)) // len(scales)
    groups = slice(inputs.start // size, inputs.stop // size)
    k, n = inputs.stop - inputs.start, outputs.stop - outputs.start
    nothing, zeros = torch.empty(0, dtype=torch.int32, device="cuda"), None
    if is_awq:
        eights = slice(outputs.start // 8, outputs.stop // 8)
        words = torch.ops._C.awq_marlin_repack(words[inputs, eights].contiguous(), k, n, 4, False)
        zeros = nibbles(stored["qzeros"][groups, eights])[..., AWQ_NIBBLES].flatten(1)
        zeros = packed(interleaved(zeros).unflatten(1, (-1, 8))[..., MARLIN_NIBBLES])
    else:
        words = words[inputs.start // 8 : inputs.stop // 8, outputs].contiguous()
        words = torch.ops._C.gptq_marlin_repack(words, nothing, k, n, 4, False)
    scales = scales[groups, outputs].half()
    if len(scales) > 1:
        scales = interleaved(scales)
    else:
        scales = scales.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(1, n).contiguous()
    workspace = torch.zeros(1024, dtype=torch.int32, device="cuda")
    number_type = UINT4 if is_awq else UINT4_BIASED
    operands = x.contiguous(), None, words, None, scales, None, None, zeros, None, None, workspace
    return torch.ops._C.marlin_gemm(*operands, number_type, len(x), n, k, True, False, True, False)


def by_head(values: torch.Tensor, head_dim: int, heads: int) -> torch.Tensor:
    """Each KV head's values, once for every head that reads it."""
    values = values.unflatten(1, (-1, head_dim))
    return values.repeat_interleave(heads // values.shape[1], 1).flatten(1)


def reference(source: Path, x: torch.Tensor) -> list[torch.Tensor]:
    model = repack.load(source)
    geometry = model.architecture.geometry

    def apply(module: str, inputs: torch.Tensor) -> torch.Tensor:
        return (
            inputs.double() @ torch.from_numpy(model.dequantize(LAYER + module)).cuda().double().T
        )

    values = by_head(apply("self_attn.v_proj", x), geometry.head_dim, geometry.heads)
    return [apply("mlp.down_proj", apply("mlp.up_proj", x)), apply("self_attn.o_proj", values)]


def sum_over_ranks(out: Path, x: torch.Tensor, tp: int) -> list[torch.Tensor]:
    tensors = load_file(out / "model.safetensors", device="cuda")
    config = json.loads((out / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    hidden, head_dim = slice(0, x.shape[1]), config.get("head_dim") or x.shape[1] // heads
    mlp = attention = 0
    for rank in range(tp):
        width, own_heads = config["intermediate_size"] // tp, heads // tp
        channels = slice(rank * width, (rank + 1) * width)
        inner = marlin(tensors, "mlp.up_proj", x, channels, hidden)
        mlp += marlin(tensors, "mlp.down_proj", inner, hidden, channels).double()
        first = rank * kv_heads // tp
        kv = slice(first * head_dim, (first + max(kv_heads // tp, 1)) * head_dim)
        values = by_head(marlin(tensors, "self_attn.v_proj", x, kv, hidden), head_dim, own_heads)
        attended = slice(rank * own_heads * head_dim, (rank + 1) * own_heads * head_dim)
        attention += marlin(tensors, "self_attn.o_proj", values, hidden, attended).double()
    return [mlp, attention]


def main() -> int:
    torch.ops.load_library(sys.argv[1])
    torch.manual_seed(0)
    worst = 0.0
    for name, scheme, tp_sizes in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = FIXTURES / "checkpoints" / name, Path(scratch, "out")
            if scheme:
                source = write_layers(Path(scratch, "source"), GEOMETRIES[name], scheme, 1)
            repack.fix(source, out, tp=tp_sizes, gpu="a100")
            x = torch.randn(16, repack.load(source).config["hidden_size"]).half().cuda()
            wanted = reference(source, x)
            for tp in tp_sizes:
                pairs = zip(sum_over_ranks(out, x, tp), wanted, strict=True)
                mlp, attention = (float((a - b).norm() / b.norm()) for a, b in pairs)
                print(f"{name} {scheme or ''} TP {tp}: MLP {mlp:.1e}, attention {attention:.1e}")
                worst = max(worst, mlp, attention) if mlp + attention >= 0 else float("inf")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
