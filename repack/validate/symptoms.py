"""Errors that several faults can cause, each with the rules for those faults, the likeliest first.

An error that has one cause is among the `symptoms` of its rule.
"""

import re
from collections.abc import Iterator

_NO_PLACE = re.compile(
    r"no (?:module or )?parameter (?:named )?'([\w.]+)'"
    r"|KeyError: '([\w.]*\.[\w.]+)'"
    r"|Parameter ([\w.]+) not found in params_dict"
)
"""How vLLM's two kinds of loader, and SGLang's, name a tensor that they have no place for."""

_PART = (
    r"\.(qweight|qzeros|g_idx|scales|weight_(packed|shape|zero_point|\w*scale\w*)|input_\w*scale)$"
)
_BY_TENSOR = {
    r"gate_gate_up_proj|qkqkv_proj": "fused-on-disk",
    r"^(base_model|tok_embeddings)\b": "stray-weight-file",
    r"^vision_tower\.(embeddings|encoder)": "vision-tower-names",
    r"e_score_correction_bias$": "routing-settings",
    r"language_model\.language_model|_orig_mod|^(model\.model|module)\b": "misnamed-tensor",
    r"^(embed_tokens|layers|norm|language_model)$|\.act_scale$": (
        "misnamed-tensor unexpected-tensor"
    ),
    r"^lm_head$": "architectures-missing unexpected-tensor",
    r"^lm_head\.weight$": "unexpected-tensor float-module-targeted",
    r"^lm_head\.(input_scale|weight_scale_2)$": "quantized-module-ignored unquantizable-module",
    rf"(\bgate|lm_head|embed_tokens|\brouter[\w.]*){_PART}": (
        "unquantizable-module quantized-module-ignored"
    ),
    r"w(13|2)_weight\.\d+\.|experts\.\d+\.\w+_proj_(packed|scale)": (
        "misnamed-tensor unexpected-tensor"
    ),
    r"w(13|2)_qzeros$": "expert-zero-points",
    r"w(13|2)_weight$": "float-module-targeted mixed-fusion",
    r"w(13|2)_\w+$": "quantized-module-ignored mixed-fusion",
    r"(gate_up|qkv)_proj\.weight$": "mixed-fusion misread-config float-module-targeted",
    r"\.weight$": "float-module-targeted unexpected-tensor",
    r"_zero_point$|\.input_scale$": (
        "scheme-mismatch quantized-module-ignored quantization-config-missing"
    ),
    _PART: "quantized-module-ignored quantization-config-missing misnamed-tensor",
    "": "unexpected-tensor misnamed-tensor",
}
_SHAPES_DIFFER = r"[\s\S]{0,300}?assert .{0,30}\.shape == loaded_weight\.shape"
_BY_ERROR = {
    r"Parameter [\w.]+\.weight_scale(_inv)? not found": "misnamed-tensor quantized-module-ignored",
    rf"in load_merged_column_weight{_SHAPES_DIFFER}": "mixed-fusion old-layout scheme-mismatch",
    rf"in load_qkv_weight{_SHAPES_DIFFER}": "mixed-fusion misread-config scheme-mismatch",
    rf"in load_row_parallel_weight{_SHAPES_DIFFER}": "scheme-mismatch group-split scale-layout",
    r"Found different quantization schemes for": "mixed-fusion misread-config",
    r"is not a valid JSON file": "unreadable-file byte-order-mark",
    r"references \d+ shard file\(s\) missing": "missing-shard stale-index",
    r"index\.json lists files outside": "index-leaves-folder",
    r"Class validation error for validator": "invalid-config unsupported-architecture",
    r"'VocabParallelEmbedding' object has no attribute 'weight'": "unquantizable-module",
    r"Attempted to load nested weight .{0,200}bitmask": "sparsity-refused",
    r"Unknown quantization method: \.": "missing-setting",
    r"Failed to find a kernel that can implement": "kernel-shape unsupported-scheme gpu-too-old",
    r"Invalid thread config: .{0,200}MKN": "kernel-limit kernel-shape",
    r"only per-tensor scales for weights and activations": "unsupported-scheme",
    r"Only support per-tensor scaling factor for fp8 KV": "kv-cache-refused",
    r"Invalid type of HuggingFace config|does not recognize this architecture": (
        "unsupported-architecture remote-code"
    ),
    r"`?run_compressed`? is only supported": "saved-uncompressed",
    r"Sizes of tensors must match except in dimension": "mixed-fusion float-module-targeted",
    r"The size of tensor a \(\d+\) must match": "float-module-targeted scheme-mismatch wrong-shape",
    r"start \(\d+\) \+ length \(\d+\) exceeds": "config-contradicts-tensors scheme-mismatch",
    r"greater than the derived max_model_len|is greater than the derived context_length": (
        "flag-conflict"
    ),
}


def likely_codes(log: str) -> Iterator[str]:
    for pattern, codes in _BY_ERROR.items():
        yield from codes.split() if re.search(pattern, log) else ()
    for name in dict.fromkeys(map("".join, _NO_PLACE.findall(log))):
        yield from next(
            codes for each, codes in _BY_TENSOR.items() if re.search(each, name)
        ).split()
