"""The planner against brute force, on lone configs of random widths."""

from itertools import product
from random import Random

import pytest

from repack.engines.target import parse_target
from repack.errors import UnsupportedError
from repack.rewrite.offer import repair_from_headers
from repack.rewrite.planner.choices import Choices
from repack.rewrite.planner.draft import make_draft
from repack.rewrite.planner.plan import make_plan
from repack.rewrite.request import FixRequest
from repack.validate.subject import Subject
from tests.support.geometries import LLAMA_8B, QWEN3_30B, gptq, packed, plan
from tools.engines.checkpoints import read_config

SEEDS = range(25, 50)


def draw(seed):
    """A model, the key of its width, and two targets of which it fails on the first."""
    random = Random(seed)
    while True:
        base, key = random.choice(
            [(LLAMA_8B, "intermediate_size"), (QWEN3_30B, "moe_intermediate_size")]
        )
        width = 128 * random.randrange(3, 24)
        config = plan(base, random.choice([packed(), gptq()]), num_hidden_layers=1, **{key: width})
        gpu = random.choice(["a100", "h100"])
        targets = [parse_target(tp=tp, gpu=gpu) for tp in random.sample([2, 4, 8], 2)]
        subject = Subject(read_config(config), targets[0])
        if not subject.prediction.runs:
            return repair_from_headers(subject, ()), key, targets


def cost(draft):
    """Speed first, then shapes that no kernel of any release gets wrong, and then size."""
    is_risky = any(warning.code == "kernel-fault" for warning, _ in draft.warnings)
    return sum(prediction.slow for prediction in draft.predictions), is_risky, draft.nbytes


def every_draft(source_index, key, targets):
    width = source_index.architecture.size(key)
    for size, wider in product((0, 64, 32, 16), range(width, width + 1025, 64)):
        sizes = frozenset({(key, wider)} if wider > width else ())
        choices = Choices(source_index.model.method.name, sizes, group_size=size)
        try:
            yield make_draft(source_index, choices, targets)
        except UnsupportedError:
            continue


@pytest.mark.parametrize("seed", SEEDS)
def test_no_padding_and_group_size_beat_the_plan(seed):
    source, key, targets = draw(seed)
    draft = make_plan(source, FixRequest(targets[:1])).draft
    passing = [
        each for each in every_draft(draft.source_index, key, targets[:1]) if not each.errors
    ]
    assert cost(draft) <= min(map(cost, passing))


@pytest.mark.parametrize("seed", SEEDS)
def test_fewer_targets_never_cost_more(seed):
    source, _, targets = draw(seed)
    one, both = (make_plan(source, FixRequest(each)).draft for each in (targets[:1], targets))
    assert one.nbytes <= both.nbytes
