import pytest
import torch

import repack
from repack.runtime.padding import PaddedBatch
from repack.runtime.runtime import open_runtime
from tests.support.architectures import CASES
from tests.support.networks import CPU, save_network, some_ids


def test_padding_takes_the_products_of_the_tokens_that_it_repeats():
    batch, seen = PaddedBatch([[1, 2, 3, 4, 5], [6, 7]], CPU), []

    def double(values):
        seen.extend(values.flatten().tolist())
        return 2 * values

    doubled = batch.on_real_tokens(double, batch.ids[..., None])
    assert seen == [1, 2, 3, 4, 5, 6, 7]
    assert doubled[1].flatten().tolist() == [12, 14, 12, 14, 12]


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gemma4", "nemotron_h", "deepseek_v4"])
def test_a_short_row_has_the_logits_that_transformers_gives_it_alone(model_type, tmp_path):
    network, (long, short) = save_network(tmp_path, model_type, **CASES[model_type]), some_ids()
    with torch.no_grad():
        expected = network(input_ids=short[None, :9]).logits[0]
    with open_runtime(repack.load(tmp_path), CPU, "float32") as runtime:
        hidden = runtime.hidden_states(PaddedBatch([long.tolist(), short[:9].tolist()], CPU))
        torch.testing.assert_close(runtime.logits(hidden[1, :9]), expected, atol=2e-4, rtol=2e-4)
