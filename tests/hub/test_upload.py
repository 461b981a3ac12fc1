import json

import pytest
from click.testing import CliRunner
from huggingface_hub import snapshot_download

import repack
from repack.hub.commands import upload as upload_command
from tests.support.hub_models import BROKEN, HEALTHY, SHARDED, without

NAME = "acme/model"
WRITE = "^(POST|PUT)"
UNKNOWN_METHOD = HEALTHY | {
    "config.json": json.dumps(
        json.loads(HEALTHY["config.json"]) | {"quantization_config": {"quant_method": "hqq"}}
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
    extras = {"README.md": b"# Card", "figures/loss.svg": b"<svg/>"}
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
    assert result.plan.keep == ("LICENSE", "model.gguf")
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


@pytest.mark.parametrize(("files", "status"), [(HEALTHY, 0), (BROKEN, 1), (UNKNOWN_METHOD, 2)])
def test_the_command(hub, folder, files, status):
    arguments = [str(write(folder, files)), NAME, "--depth", "headers", "--json"]
    result = CliRunner().invoke(upload_command, arguments, catch_exceptions=False)
    assert result.exit_code == status
    assert json.loads(result.stdout)["uploaded"] == (NAME in hub.repos) == (status == 0)
