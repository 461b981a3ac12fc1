"""What the code that reads a config takes: vLLM itself, transformers and compressed-tensors."""
