"""Check a quantized checkpoint against vLLM and your GPUs, and repack it exactly."""
