"""The longest context that a config allows, as vLLM derives it."""

from repack.model.architecture import Architecture

LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "proportional")
_WHERE_NONE_IS_STATED = 2048


def longest_allowed(architecture: Architecture) -> int | None:
    """None if the config sets no limit."""
    lengths = (length for key in LENGTH_KEYS if (length := architecture.size(key)) > 0)
    length = max(architecture.size("model_max_length"), 0) or min(lengths, default=0)
    rope = _rope(architecture)
    factor = rope.get("factor") if _rope_type(rope) not in _ALREADY_SCALED else None
    if isinstance(factor, int | float) and 1 < factor < 1 << 20:
        length = length if "gemma3" in architecture.model_type else int(length * factor)
    return length or None


def default_length(architecture: Architecture) -> int:
    """What the engine serves if it is given no length."""
    is_short = _rope_type(_rope(architecture)) in ("su", "longrope")
    short = architecture.size("original_max_position_embeddings") if is_short else 0
    return max(short, 0) or longest_allowed(architecture) or _WHERE_NONE_IS_STATED


def _rope(architecture: Architecture) -> dict[str, object]:
    stated = architecture.text.raw
    rope = stated.get("rope_scaling") or stated.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def _rope_type(rope: dict[str, object]) -> object:
    return rope.get("rope_type", rope.get("type"))
