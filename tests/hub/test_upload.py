import json
import threading

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import save

import repack
from repack.checkpoint import remote_calls
from tests.support.command import run
from tests.support.editing import edit_tensors
from tests.support.hub_models import BROKEN, HEALTHY, SHARDED, without
from tests.support.loopback import Answer
from tests.support.stand_in_hub import TOKEN

NAME = "acme/model"
WRITE = "^(POST|PUT)"
INDEX = "model.safetensors.index.json"
DRAFT = save({"mtp.fc.weight": np.ones(4, np.float32)})
OTHER_TOKEN = "hf_" + "aB3" * 11 + "z"
PRIVATE_KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nb3Bl\n"
LITTER = ["token", "prod.env", "id_rsa", "train.jsonl", "optimizer.pt", "wandb/run/debug.log"]
UNKNOWN_METHOD = HEALTHY | {
    "config.json": json.dumps(
        json.loads(HEALTHY["config.json"]) | {"quantization_config": {"quant_method": "torchao"}}
    ).encode()
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model", HEALTHY)


def upload(folder, **options):
    return repack.upload(folder, NAME, depth="weights", **options)


def published(hub, revision="main"):
    return without(hub.repos[NAME].files(revision), ".gitattributes")


def test_a_new_repo_is_private_and_gets_one_commit(hub, folder, capsys):
    extras = {"README.md": b"![](figures/loss.svg)", "figures/loss.svg": b"<svg/>", "LICENSE": b"a"}
    result = upload(write(folder, extras))
    assert published(hub) == HEALTHY | extras
    assert hub.repos[NAME].private
    assert len(hub.seen("/commit/")) == 1
    assert result.uploaded and result.url.endswith(hub.repos[NAME].resolve("main"))
    assert capsys.readouterr().out == ""


def test_public_applies_to_a_new_repo_only(hub, folder):
    assert not upload(folder, public=True).plan.private
    assert not hub.repos[NAME].private
    hub.repos[NAME].private = True
    assert upload(folder, public=True).plan.private


@pytest.mark.parametrize(
    ("files", "options", "verdict"),
    [
        (BROKEN, {"allow_incomplete": True}, "fail"),
        (HEALTHY, {"tp": 7}, "fail"),
        (UNKNOWN_METHOD, {}, "incomplete"),
        (HEALTHY, {"dry_run": True}, "pass"),
    ],
)
def test_nothing_is_written(hub, folder, files, options, verdict):
    result = upload(write(folder, files), **options)
    assert (result.report.verdict, result.uploaded) == (verdict, False)
    assert hub.seen(WRITE) == []


def test_allow_incomplete(hub, folder):
    assert upload(write(folder, UNKNOWN_METHOD), allow_incomplete=True).uploaded
    assert b"repack check: incomplete" in hub.seen("/commit/")[0].body


def test_hidden_files_and_outside_links_stay_behind(hub, folder, tmp_path):
    write(folder, {".env": b"key", ".git/config": b"key", "logs/.netrc": b"key"})
    outside = write(tmp_path / "home", {"id_rsa": b"key"})
    (folder / "notes.txt").symlink_to(outside / "id_rsa")
    (folder / "home").symlink_to(outside)
    (folder / "settings.txt").symlink_to(".env")
    plan = upload(folder).plan
    assert published(hub) == HEALTHY
    assert plan.left_behind == (".env", ".git", "home", "logs", "notes.txt", "settings.txt")


def test_a_model_is_not_published_without_a_linked_shard(hub, folder, tmp_path):
    shard = folder / "model.safetensors"
    shard.symlink_to(shard.rename(tmp_path / "elsewhere"))
    with pytest.raises(repack.UsageError, match=r"needs model\.safetensors"):
        upload(folder)
    assert hub.seen(WRITE) == []


def test_a_cache_snapshot_can_be_uploaded(hub):
    hub.add_repo("other/model", HEALTHY)
    upload(snapshot_download("other/model"))
    assert published(hub) == HEALTHY


def test_stale_files_are_shown_first_and_deleted_in_the_same_commit(hub, folder):
    kept = {"LICENSE": b"a", "model.gguf": b"b", "old/model.safetensors": b"c"}
    hub.add_repo(NAME, SHARDED | kept | {"quantize_config.json": b"{}"})
    shown = []
    result = upload(folder, on_plan=lambda plan: shown.append((str(plan), hub.seen(WRITE))))
    assert published(hub) == HEALTHY | kept
    assert len(hub.seen("/commit/")) == 1
    assert result.plan.keep == tuple(kept)
    ((plan, writes_so_far),) = shown
    assert writes_so_far == []
    assert len(result.plan.delete) == 6 and all(name in plan for name in result.plan.delete)


def test_an_export_replaces_no_weights(hub, tmp_path):
    hub.add_repo(NAME, HEALTHY)
    export = {"config.json": HEALTHY["config.json"], "model.gguf": b"GGUF"}
    upload(write(tmp_path / "gguf", export), allow_incomplete=True)
    assert published(hub) == HEALTHY | export


def test_the_repos_gitignore_drops_no_shard(hub, folder):
    hub.add_repo(NAME, {".gitignore": b"*.safetensors"})
    upload(folder)
    assert without(published(hub), ".gitignore") == HEALTHY


def test_a_pull_request_leaves_main_alone(hub, folder):
    hub.add_repo(NAME, SHARDED)
    assert upload(folder, create_pr=True).url.endswith("/discussions/1")
    assert (published(hub), published(hub, "refs/pr/1")) == (SHARDED, HEALTHY)


def test_a_push_by_someone_else_voids_the_plan(hub, folder):
    repo = hub.add_repo(NAME)
    with pytest.raises(repack.HubError, match="A commit has happened since"):
        upload(folder, on_plan=lambda _: repo.commit(SHARDED))
    assert published(hub) == SHARDED


def test_a_folder_that_changes_after_its_check_is_not_committed(hub, folder):
    with pytest.raises(repack.SourceError, match="changed after its check"):
        upload(folder, on_plan=lambda _: write(folder, BROKEN))
    assert hub.seen("/commit/") == []


def test_a_commit_is_retried_only_if_it_cannot_have_landed(hub, folder):
    hub.fail("/commit/", 429, times=2)
    hub.fail("/commit/", 504, after_acting=True)
    with pytest.raises(repack.HubError, match="may have landed"):
        upload(folder, create_pr=True)
    assert len(hub.repos[NAME].threads) == 1


@pytest.mark.parametrize(
    ("token", "message"), [("", "needs a token"), ("hf_bad", "Check the token")]
)
def test_a_bad_token_is_found_before_the_check(hub, folder, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(repack.HubError, match=message):
        upload(write(folder, BROKEN))


def test_bad_arguments(hub, folder):
    with pytest.raises(repack.UsageError, match="org/name"):
        repack.upload(folder, "model")
    with pytest.raises(repack.SourceError, match="not a folder"):
        upload(folder / "config.json")
    with pytest.raises(repack.SourceError, match="not a folder"):
        repack.upload(NAME, str(folder))


@pytest.mark.parametrize(("files", "status"), [(HEALTHY, 0), (BROKEN, 1), (UNKNOWN_METHOD, 2)])
def test_the_command(hub, folder, files, status):
    result = run("upload", write(folder, files), NAME, "--depth", "headers", "--json")
    assert result.exit_code == status
    assert json.loads(result.stdout)["uploaded"] == (NAME in hub.repos) == (status == 0)


def edited(files, name, **changes):
    return files | {name: json.dumps(json.loads(files[name]) | changes).encode()}


def test_all_but_the_models_files_stay_behind_and_each_is_named(hub, folder):
    litter = [*LITTER, "train.py", "plot.png", *(f"notes-{n}.txt" for n in range(40))]
    result = upload(write(folder, dict.fromkeys(litter, OTHER_TOKEN.encode())))
    assert published(hub) == HEALTHY
    assert set(result.plan.left_behind) == {name.partition("/")[0] for name in litter}
    assert all(name in repr(result) for name in result.plan.left_behind)


@pytest.mark.parametrize(
    ("include", "sent"),
    [
        ("*.jsonl", ["train.jsonl"]),
        (["wandb/", "./token"], ["wandb/run/debug.log", "token"]),
        ("*", LITTER),
        (".env", [".env"]),
    ],
)
def test_include_sends_more(hub, folder, tmp_path, include, sent):
    write(folder, dict.fromkeys([*LITTER, ".env", "wandb/.netrc"], b"text"))
    (folder / "link.jsonl").symlink_to(write(tmp_path, {"outside": b"key"}) / "outside")
    upload(folder, include=include)
    assert published(hub) == HEALTHY | dict.fromkeys(sent, b"text")


def test_a_pattern_that_matches_nothing_is_a_mistake(hub, folder):
    result = run("upload", folder, NAME, "--include", "*.json", "--include", "evals/*")
    assert result.exit_code == 2 and "'evals/*' matches no file" in result.stderr


def test_what_the_models_files_point_to_is_sent(hub, folder):
    card = '<img src="./art/a%20b.png"> [x]: c.JPG ![](https://host/d.png) ![](../e.png)'
    wanted = edited(HEALTHY, "config.json", auto_map={"AutoModel": "modeling_x.X"}) | {
        "modeling_x.py": b"from .layers import A\nfrom . import rope\n",
        "modules.json": b'[{"path": "", "type": "A"}, {"path": "2_Dense", "type": "B"}]',
        "README.md": card.encode(),
    }
    wanted |= dict.fromkeys(["layers.py", "rope.py", "art/a b.png", "c.JPG", "NOTICE.txt"], b"")
    wanted |= {"2_Dense/model.safetensors": DRAFT, "additional_chat_templates/tools.jinja": b""}
    others = ["2_Dense/log.txt", "art/draft.png", "d.png", "e.png", "license_server.py"]
    files = wanted | dict.fromkeys(others, b"")
    result = upload(write(folder, files), allow_incomplete=True)
    assert published(hub) == wanted
    assert list(result.plan.left_behind) == others


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": f"login('{OTHER_TOKEN}')".encode()},
        {"README.md": TOKEN.encode()},
        {"LICENSE": PRIVATE_KEY.encode()},
        edited(HEALTHY, "tokenizer_config.json", token=OTHER_TOKEN),
        {"extra.txt": OTHER_TOKEN.encode("utf-16")},
        {"extra.txt": b"\n" * ((16 << 20) - 9) + OTHER_TOKEN.encode()},
        {"extra.safetensors": save({"w": np.ones(1)}, {"hub_token": OTHER_TOKEN})},
    ],
)
def test_a_secret_is_refused_and_not_quoted(hub, folder, files):
    with pytest.raises(repack.UsageError, match=r"holds .*(token|private key)") as caught:
        upload(write(folder, files), include="*")
    assert "hf_" not in str(caught.value)
    assert hub.seen(WRITE) == []


def test_a_placeholder_is_no_secret(hub, folder):
    card = f"hf_hub_download(token='hf_{'x' * 34}') for the task-{'a1' * 20}"
    assert upload(write(folder, {"README.md": card.encode()})).uploaded


def test_a_linked_template_is_never_left_out(hub, folder, tmp_path):
    (folder / "chat_template.jinja").symlink_to(write(tmp_path, {"t": b"{{ messages }}"}) / "t")
    with pytest.raises(repack.UsageError, match=r"needs chat_template\.jinja"):
        upload(folder)


@pytest.mark.parametrize("indexed", [False, True])
def test_weights_that_are_not_replaced_stay_and_vllm_is_kept_from_them(hub, folder, indexed):
    kept = dict.fromkeys(["mtp.safetensors", "adapter_model.safetensors"], DRAFT)
    kept["adapter_config.json"] = b"{}"
    old = {"gptq_model-4bit.safetensors": HEALTHY["model.safetensors"]}
    if indexed:
        files = {"a": "mtp.safetensors", "b": "gptq_model-4bit.safetensors"}
        old[INDEX] = json.dumps({"weight_map": files}).encode()
    hub.add_repo(NAME, kept | old)
    assert upload(folder).plan.delete == ("gptq_model-4bit.safetensors",)
    assert without(published(hub), INDEX) == HEALTHY | kept
    assert set(json.loads(published(hub)[INDEX])["weight_map"].values()) == {"model.safetensors"}
    assert repack.check(NAME, depth="weights").verdict == "pass"


def test_the_repo_is_checked_as_it_will_stand(hub, folder):
    hub.add_repo(NAME, {"special_tokens_map.json": b"{"})
    result = upload(folder)
    assert result.report.verdict == "fail"
    assert "special_tokens_map.json" in result.report.findings[0].message
    assert hub.seen(WRITE) == []


def test_the_probe_uses_a_tokenizer_that_only_the_repo_has(hub, folder):
    hub.add_repo(NAME, HEALTHY)
    options = {"dry_run": True, "tokens": 32}
    whole = repack.upload(folder, NAME, **options).report.probe
    (folder / "tokenizer.json").unlink()
    assert repack.upload(folder, NAME, **options).report.probe.score == whole.score


def test_an_old_template_may_not_override_the_folders(hub, folder):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    hub.add_repo(NAME, {"chat_template.jinja": f"Old: {template}".encode()})
    write(folder, edited(HEALTHY, "tokenizer_config.json", chat_template=template))
    with pytest.raises(repack.UsageError, match="another chat template"):
        upload(folder)
    assert hub.seen(WRITE) == []


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        ("caf\N{LATIN SMALL LETTER E WITH ACUTE}".encode("cp1252"), "not UTF-8"),
        (b"---\ntags: [a\n---\n", "metadata is not valid"),
        (b"---\n- a\n---\n", "metadata is not valid"),
        (b"---\nlicense: mine\n---\n", "license is not allowed"),
    ],
)
def test_a_bad_card_is_found_before_anything_is_made(hub, folder, card, cause):
    refusal = Answer({"errors": [{"message": "license is not allowed"}]}, 400)
    hub.intercept("validate-yaml", lambda *_: refusal)
    with pytest.raises(repack.UsageError, match=rf"README\.md: .*{cause}"):
        upload(write(folder, {"README.md": card}))
    assert hub.seen(WRITE) == hub.seen("validate-yaml")


@pytest.mark.parametrize("call", ["whoami", "validate", "repos/create", "preupload", "/commit/"])
def test_a_silent_hub_times_out(hub, folder, monkeypatch, call):
    monkeypatch.setattr(remote_calls, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(remote_calls, "COMMIT_SECONDS", 0.5)
    monkeypatch.setattr(remote_calls, "RETRY_SECONDS", ())
    monkeypatch.setattr("time.sleep", lambda _: None)
    over = threading.Event()
    hub.intercept(call, lambda *_: (over.wait(), Answer(status=500))[1], 99)
    with pytest.raises(repack.HubError, match="did not answer in time"):
        upload(write(folder, {"README.md": b"# Card"}))
    over.set()


def test_a_missing_or_stale_card_is_pointed_out(hub, folder, tmp_path):
    def advice(source=folder):
        return " ".join(upload(source, dry_run=True).notes)

    assert "no model card" in advice()
    (folder / "README.md").write_text("# The base's own card\n")
    assert "does not say that the model is quantized" in advice()
    (folder / "README.md").write_text(repack.check(folder, depth="weights").to_markdown())
    assert advice() == ""
    fixed = repack.fix(folder, tmp_path / "fixed", tp=2).out
    assert "another scheme" in advice(fixed)
    (folder / "README.md").write_text("Quantized to 4 bits.\n")
    fixed = repack.fix(folder, tmp_path / "again", tp=2).out
    assert "not been edited since" in advice(fixed)
    hub.add_repo(NAME, {"README.md": (folder / "README.md").read_bytes()})
    (folder / "README.md").unlink()
    assert "the repo keeps its own" in advice()


def test_the_gate_stops_an_upload(hub, folder, tmp_path):
    base = repack.fix(folder, tmp_path / "base", format="dense").out
    with edit_tensors(base) as tensors:
        tensors["model.norm.weight"] *= 1.05
    result = repack.upload(folder, NAME, base=base, max_kl=1e-6, device="cpu")
    assert any("over --max-kl" in finding.message for finding in result.report.findings)
    assert not result.uploaded and NAME not in hub.repos
