import copy
import json
import os
import random
import re
from collections import Counter

import pytest
from huggingface_hub import WebhookPayload
from huggingface_hub.utils import validate_repo_id

from repack.hub.webhook.payload import PAYLOAD_BYTES, PayloadError, Push, parse_delivery
from repack.hub.webhook.settings import WebhookSettings
from tests.support.hub_webhook import discussion_payload, payload, push_payload

SETTINGS = WebhookSettings(watch=("Acme", "solo/model"))
OLD, NEW = "a" * 40, "b" * 40
FUZZ_INPUTS = int(os.environ.get("REPACK_FUZZ_INPUTS", 3000))


def update(ref="refs/heads/main", old=OLD, new=NEW):
    return {"ref": ref, "oldSha": old, "newSha": new}


def parse(value):
    return parse_delivery(json.dumps(value).encode(), SETTINGS)


MANY_REFS = push_payload(
    "acme/model",
    update(),
    update("refs/tags/v1", None),
    update("refs/pr/12", None),
    update("refs/pr/11", new=None),
    update("refs/convert/parquet"),
    update("refs/heads/gptq/4bit", new=None),
)
OTHER_EVENTS = [
    payload("acme/model", "repo", "create"),
    payload("acme/model", "repo.config", updatedConfig={"private": False}),
    payload("acme/model", "repo", "move", movedTo={"name": "b/c", "owner": {"id": "1"}}),
    discussion_payload("acme/model", "discussion", 1, "Hello"),
    discussion_payload("acme/model", "discussion.comment", 1, "Hello"),
]


@pytest.mark.parametrize("value", [MANY_REFS, *OTHER_EVENTS])
def test_the_tests_payloads_fit_the_clients_own_schema(value):
    assert WebhookPayload.model_validate(value).repo.name == "acme/model"


def test_pushes_are_the_updated_branches_and_pull_requests():
    pushes = parse(MANY_REFS).pushes
    assert pushes == (
        Push("acme/model", "refs/heads/main", OLD, NEW),
        Push("acme/model", "refs/pr/12", None, NEW),
        Push("acme/model", "refs/heads/gptq/4bit", OLD, None),
    )
    places = [(push.revision, push.pull_request) for push in pushes]
    assert places == [("main", None), ("refs/pr/12", 12), ("gptq/4bit", None)]


def test_a_narrower_scope_counts_as_its_parent():
    assert parse(payload("solo/model", "repo.content.new", updatedRefs=[update()])).pushes


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        *((event, "not a push") for event in OTHER_EVENTS),
        *(
            (push_payload("acme/data", update(), repo_type=kind), "not a model repo")
            for kind in ("dataset", "space", "bucket")
        ),
        *(
            (push_payload(name, update()), "not a watched repo")
            for name in ("acme2/model", "solo/model2", "acme", "acme/../b", "acme/a?b", "acme/a\n")
        ),
        *(
            (push_payload("acme/model", update(ref)), "no branch or pull request changed")
            for ref in ("refs/tags/v1", "refs/heads/..", "refs/pr/0", "refs/heads/a\nb", "main")
        ),
    ],
)
def test_ignored(value, reason):
    delivery = parse(value)
    assert (delivery.pushes, delivery.ignored_because) == ((), reason)


@pytest.mark.parametrize(
    "value",
    [None, {}, push_payload("acme/model", update(new="main")), " " * PAYLOAD_BYTES],
    ids=["null", "empty", "no hash", "too long"],
)
def test_refused(value):
    with pytest.raises(PayloadError):
        parse(value)


ODD_VALUES = [None, True, -1, 1e308, 10**30, "", [], {}, [None], [[]], {"ref": 1}, "x" * 5000]
ODD_TEXTS = [
    "/",
    "..",
    "--",
    ".git",
    "\n",
    "\0",
    "\ud800",
    "\u212a",
    "\u0661",
    "%2f",
    "?",
    "@",
    " ",
]


def mutated(rng):
    value = copy.deepcopy(MANY_REFS if rng.random() < 0.8 else rng.choice(OTHER_EVENTS))
    for _ in range(rng.randint(0, 3)):
        holder, key = rng.choice(list(slots(value)))
        if isinstance(text := holder[key], str) and rng.random() < 0.7:
            cut = rng.randint(0, len(text))
            holder[key] = text[:cut] + rng.choice(ODD_TEXTS) + text[cut + rng.randint(0, 2) :]
        elif rng.random() < 0.3:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    body = bytearray(json.dumps(value).encode())
    for _ in range(rng.choice([0, 0, 1, 4])):
        cut = rng.randrange(len(body) + 1)
        noise = rng.choice([b"", rng.randbytes(1), b"[" * 5000, b'"', body[cut // 2 : cut]])
        body[cut : cut + rng.choice([0, 1, 40])] = noise
    return bytes(body)


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def test_fuzzed_payloads_are_refused_ignored_or_safe():
    rng, outcomes = random.Random(7), Counter()
    for _ in range(FUZZ_INPUTS):
        try:
            delivery = parse_delivery(mutated(rng), SETTINGS)
        except PayloadError:
            outcomes["refused"] += 1
            continue
        outcomes["ignored" if delivery.ignored_because else "accepted"] += 1
        assert bool(delivery.pushes) != bool(delivery.ignored_because)
        for push in delivery.pushes:
            validate_repo_id(push.repo_id)
            assert push.repo_id.lower().startswith("acme/") and push.repo_id.isascii()
            assert re.fullmatch(rb"refs/(pr/\d+|heads/[^\0- ]+)", push.ref.encode())
            assert ".." not in push.ref
            assert push.commit is None or len(bytes.fromhex(push.commit)) == 20
    print(dict(outcomes))
    assert min(outcomes[kind] for kind in ("refused", "ignored", "accepted")) > FUZZ_INPUTS / 20
