import json
import shutil

import pytest

from ninefold.errors import InputError
from ninefold.rl.stages.store import Store


def writes(text):
    return lambda folder: (folder / "out").write_text(text)


def test_a_stage_is_redone_only_when_its_settings_or_inputs_change(tmp_path):
    def run(first, second, text):
        store = Store(tmp_path, None)
        source = store.stage("first", first, [], writes(str(first)))
        return (store.stage("second", second, [source], writes(text)).path / "out").read_text()

    assert [run(1, 1, "a"), run(1, 1, "b"), run(1, 2, "c"), run(2, 1, "d"), run(1, 1, "e")] == list("aacda")


def test_an_interrupted_stage_starts_again_in_an_empty_folder(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path, None).stage("only", 0, [], interrupted)
    artifact = Store(tmp_path, None).stage("only", 0, [], writes("whole"))
    assert sorted(path.name for path in artifact.path.iterdir()) == ["out", "stage.json"]


def test_a_stage_from_a_later_version_is_refused(tmp_path):
    manifest = Store(tmp_path, None).stage("only", 0, [], writes("")).path / "stage.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="newer version"):
        Store(tmp_path, None).stage("only", 0, [], writes(""))


def test_another_runs_stage_is_copied_only_if_it_is_finished_and_the_same(tmp_path):
    other = Store(tmp_path / "other", None)
    kept = other.stage("kept", 1, [], writes("theirs"))
    (other.stage("unfinished", 1, [], writes("theirs")).path / "stage.json").unlink()
    store = Store(tmp_path / "own", None, reuse=tmp_path / "other")
    asked = [store.stage(*stage, [], writes("ours")) for stage in (("kept", 1), ("kept", 2), ("unfinished", 1))]
    shutil.rmtree(tmp_path / "other")
    assert [(each.path / "out").read_text() for each in asked] == ["theirs", "ours", "ours"]
    assert asked[0].digest == kept.digest
