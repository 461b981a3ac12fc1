"""What vLLM's API server does with the files beside the weights, which the oracle leaves out.

    VLLM_PYTHON -m tools.frontend_oracle < requests.jsonl > answers.jsonl

It answers each line as it comes, for an H100. Requests and answers are the oracle's, and a request
with "frontend_only" builds no model.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from repack.checkpoint.json_file import Json
from repack.engines.oracle import child, vllm_host
from repack.engines.oracle.stand_ins import confine_to

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "generation_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
"""Those that only the front end reads."""

QUESTION = "What is seven times six?"


def load_tokenizer(folder: Path) -> None:
    from vllm.tokenizers.hf import CachedHfTokenizer

    tokenizer = CachedHfTokenizer.from_pretrained(str(folder), truncation_side="left")
    if not tokenizer.decode(tokenizer.encode(QUESTION), skip_special_tokens=True).strip():
        raise ValueError("the tokenizer knows no token of the question")
    if tokenizer.chat_template is not None:
        chat = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if QUESTION not in prompt:
            raise ValueError("the chat template drops the question")


def load_generation_config(folder: Path) -> None:
    """Its values become the defaults of every request."""
    from vllm import SamplingParams
    from vllm.config import ModelConfig
    from vllm.transformers_utils.config import try_get_generation_config

    config = try_get_generation_config(str(folder), trust_remote_code=False)
    stated = config.to_diff_dict() if config else {}
    model = SimpleNamespace(
        generation_config="auto",
        override_generation_config={},
        try_get_generation_config=stated.copy,
    )
    defaults = ModelConfig.get_diff_sampling_param(model)
    SamplingParams(**defaults).update_from_generation_config(stated, 0)


def answer(request: Json) -> Json:
    from repack.engines.oracle import vllm_steps

    folder, found = request["path"], {}
    confine_to(folder)
    if not request.get("frontend_only"):
        found = child.answer(vllm_steps, request | {"reads_values": True})
    for stage in () if "error" in found else (load_generation_config, load_tokenizer):
        try:
            stage(Path(folder))
        except BaseException as error:  # the tokenizers library panics on some files
            return found | child.describe_error(error, folder) | {"fell_short": False}
    return found


def start() -> None:
    vllm_host.pretend("sm_90", 90, has_toolkit=False)
    time.sleep = lambda _: None  # vLLM waits before it reads a bad config again
    gc.freeze()  # or every collection walks all of vLLM


def main() -> None:
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    start()
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
