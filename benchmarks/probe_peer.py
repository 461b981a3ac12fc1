"""The probe's job, done the usual way: transformers and compressed-tensors, with the model loaded.

Usage: probe_peer.py MODEL PASSAGES_JSON DEVICE
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "Once upon a time, there was", "def is_prime(n):", "Hello"]


def main(folder: str, passages: str, device: str) -> None:
    start = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    losses = []
    with torch.no_grad():
        for text in json.loads(passages):
            ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
            losses.append(model(ids, labels=ids).loss.item())
        prompts = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(device)
        model.generate(**prompts, min_new_tokens=32, max_new_tokens=32, do_sample=False)
    print(json.dumps({"losses": losses, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
