"""How to quantize a model so that it runs on some targets."""
