"""Uploads, against a fake hub."""

import pytest
from fake_hub import TOKEN, FakeHub
from huggingface_hub import constants, get_session

import ninefold
from ninefold.core.errors import InputError, RunError
from ninefold.pipeline.run_folder import hub, model_card
from ninefold.rl.models.storage.export import ExportConfig
from support.pretrained import pretrained
from support.runs import ONE_CELL

CONFIG = ExportConfig(push_to_hub="ada/m")


@pytest.fixture
def fake(monkeypatch, tmp_path):
    with FakeHub() as server:

        def only_the_fake(request):
            if not str(request.url).startswith(f"{server.url}/"):
                pytest.fail(f"a request was meant for {request.url}")

        monkeypatch.setitem(get_session().event_hooks, "request", [only_the_fake])
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    (tmp_path / "README.md").write_text(model_card.signed("New.", "2"))
    return tmp_path


def test_a_run_uploads_its_model_and_card_privately_and_nothing_else(fake, tmp_path, local_actors, progress_log):
    words = ["experiment=smoke", pretrained(tmp_path / "base"), *ONE_CELL, "stages=[sft]", "probe.times=0"]
    words += ["precision=fp32", "eval.greedy=false", "wandb.mode=disabled", f"run_dir={tmp_path / 'run'}"]
    ninefold.run(*words)
    export = tmp_path / "run/export"
    assert fake.private is None
    (export / "notes.txt").write_text("Not for the hub.")

    progress_log.clear()
    ninefold.run(*words, "export.push_to_hub=ada/m")
    assert len(list(tmp_path.glob("run/stages/export-*"))) == 1
    assert fake.private
    assert fake.files == {path.name: path.read_bytes() for path in export.iterdir() if path.name != "notes.txt"}
    assert b"ninefold serve model=ada/m " in fake.files["README.md"]
    assert b"--dtype float32" in fake.files["README.md"]
    assert b'"F32"' in fake.files["model.safetensors"]
    assert b'"BF16"' not in fake.files["model.safetensors"]
    assert not any(str(tmp_path).encode() in content for content in fake.files.values())
    assert TOKEN not in progress_log.text


def test_a_run_that_could_not_upload_is_refused_before_it_trains(fake, tmp_path):
    words = ["experiment=smoke", pretrained(tmp_path / "base"), *ONE_CELL, f"run_dir={tmp_path / 'run'}"]
    with pytest.raises(InputError, match=r"export\.push_to_hub: the token is for ada, lab, and not for bob"):
        ninefold.run(*words, "export.push_to_hub=bob/m")
    assert not list(tmp_path.glob("run/stages/*/"))


@pytest.mark.parametrize(
    ("name", "token", "state", "message"),
    [
        ("m", TOKEN, {}, "OWNER/NAME"),
        ("../runs/m", TOKEN, {}, "Repo id"),
        ("ada/m", "", {}, "needs a token"),
        ("ada/m", "hf_expired", {}, "did not accept the token"),
        ("ada/m", TOKEN, {"role": "read"}, "can only read"),
        ("ada/m", TOKEN, {"private": False}, "ada/m is public"),
    ],
)
def test_what_the_check_refuses(fake, monkeypatch, name, token, state, message):
    monkeypatch.setenv("HF_TOKEN", token)
    vars(fake).update(state)
    with pytest.raises(InputError, match=message):
        hub.check(ExportConfig(push_to_hub=name), has_export=True)


def test_the_check_makes_nothing_and_needs_an_export(fake):
    hub.check(ExportConfig(push_to_hub="lab/m"), has_export=True)
    assert fake.private is None
    with pytest.raises(InputError, match="has no export"):
        hub.check(CONFIG, has_export=False)


def test_a_repository_that_has_become_public_gets_nothing_unless_that_is_allowed(fake, folder):
    fake.private = False
    with pytest.raises(InputError, match="is public"):
        hub.push(CONFIG, folder, ["model.safetensors"])
    assert not fake.files
    hub.push(ExportConfig(push_to_hub="ada/m", private=False), folder, ["model.safetensors"])
    assert fake.files.keys() == {"model.safetensors", "README.md"}


@pytest.mark.parametrize("edit", [b"", b"My words."])
def test_an_earlier_model_is_replaced_but_not_a_users_files(fake, folder, edit):
    card = edit + model_card.signed("Old.", "1").encode()
    fake.private = True
    fake.files = {"README.md": card, "LICENSE": b"MIT", "model-00001-of-00002.safetensors": b"old"}
    hub.push(CONFIG, folder, ["model.safetensors"])
    expected = card if edit else (folder / "README.md").read_bytes()
    assert fake.files == {"README.md": expected, "LICENSE": b"MIT", "model.safetensors": b"weights"}


def test_a_users_own_readme_is_not_uploaded(fake, folder):
    (folder / "README.md").write_text("Private notes.")
    hub.push(CONFIG, folder, ["model.safetensors"])
    assert fake.files.keys() == {"model.safetensors"}


def test_a_failed_upload_says_that_the_run_has_finished(fake, folder):
    fake.refuses_commits = True
    with pytest.raises(RunError, match=r"the run has finished, but uploading .* failed: 403"):
        hub.push(CONFIG, folder, ["model.safetensors"])
