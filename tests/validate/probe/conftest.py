"""A tiny model that has learned some of the probe's text, and so passes the probe honestly."""

import shutil

import pytest
import torch
import transformers

from repack.validate.probe.text import read_passage
from tests.support.networks import TEXT, save_network

STEPS = 100
CONTEXT = 128


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    """It knows the start of the code passage by heart, and nothing of the others."""
    folder = tmp_path_factory.mktemp("coder")
    network = save_network(folder, "llama", **TEXT | {"initializer_range": 0.02})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.encode(read_passage("code"))
    window = torch.tensor([text[:CONTEXT]])
    optimizer = torch.optim.Adam(network.parameters(), lr=0.004)
    for _ in range(STEPS):
        network(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def coder_copy(coder, tmp_path):
    return shutil.copytree(coder, tmp_path / "copy")
