"""Makes repack/model/architectures.json.gz from transformers' classes and from real vLLM."""
