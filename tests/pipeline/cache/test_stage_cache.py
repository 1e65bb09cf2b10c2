import hashlib
import json
import logging
import os
import shutil
from dataclasses import dataclass, field, make_dataclass
from types import SimpleNamespace

import pytest

from ninefold.core.disk import FileDigests
from ninefold.core.errors import InputError, RunError
from ninefold.pipeline.cache import stage_cache
from ninefold.pipeline.cache.fingerprint import section_entries, value_entries, version_entry
from ninefold.pipeline.cache.folders import StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache


def writes(text):
    return lambda folder: (folder / "out.json").write_text(text)


def output(stage):
    return (stage.path / "out.json").read_text()


def only(run_dir, fingerprint, text="", reuse=None):
    return StageCache(StageFolders(run_dir, reuse)).obtain("only", fingerprint, [], writes(text))


def settings(defaults, **values):
    """The fingerprint of a config whose fields have these defaults."""
    fields = [(name, int, field(default=default)) for name, default in defaults.items()]
    return section_entries("rl", make_dataclass("Settings", fields)(**values))


def test_a_stage_is_redone_only_when_its_settings_or_inputs_change(tmp_path):
    def run(first, second, text):
        cache = StageCache(StageFolders(tmp_path))
        source = cache.obtain("first", value_entries({"a": first}), [], writes(str(first)))
        return output(cache.obtain("second", value_entries({"b": second}), [source], writes(text)))

    assert [run(1, 1, "a"), run(1, 1, "b"), run(1, 2, "c"), run(2, 1, "d"), run(1, 1, "e")] == list("aacda")


def test_a_new_field_at_its_default_changes_no_hash(tmp_path):
    before = only(tmp_path / "run", settings({"steps": 1}, steps=5), "old")
    upgraded = settings({"steps": 1, "added": 0}, steps=5)
    assert output(only(tmp_path / "run", upgraded, "new")) == "old"
    assert only(tmp_path / "fresh", upgraded).path.name == before.path.name
    assert output(only(tmp_path / "run", settings({"steps": 1, "added": 0}, steps=5, added=1), "new")) == "new"


def test_a_default_that_changes_redoes_the_stage_unless_the_old_value_is_set(tmp_path):
    old = only(tmp_path, settings({"steps": 1}), "one")
    assert output(only(tmp_path, settings({"steps": 2}), "two")) == "two"
    assert only(tmp_path, settings({"steps": 2}, steps=1), "again") == old
    assert output(old) == "one"


def test_a_nested_default_is_its_parents():
    inner = make_dataclass("Inner", [("lr", float, field(default=1.0))])

    @dataclass
    class Outer:
        optim: inner = field(default_factory=lambda: inner(2.0))

    assert [section_entries("sft", Outer(inner(lr)))["sft.optim.lr"].is_default for lr in (1.0, 2.0)] == [False, True]


def test_the_log_names_the_nearest_folders_key_and_quotes_a_fix(tmp_path, caplog):
    only(tmp_path, value_entries({"a": 1, "b": 1, "c": 1}))
    only(tmp_path, value_entries({"a": 2, "b": 2, "c": 1}) | version_entry("the grader", ["first fix"]))
    with caplog.at_level(logging.INFO, "ninefold"):
        only(
            tmp_path, value_entries({"a": 2, "b": 2, "c": 3}) | version_entry("the grader", ["first fix", "second fix"])
        )
    assert caplog.messages == ["[1] only: redone, because c: 1 -> 3; the grader was fixed (second fix)"]


def test_an_interrupted_stage_starts_again_with_no_output_and_loses_no_file(tmp_path):
    def interrupted(folder):
        (folder / "half.json").write_text("half")
        (folder / "notes.txt").write_text("mine")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        StageCache(StageFolders(tmp_path)).obtain("only", {}, [], interrupted)
    stage = only(tmp_path, {}, "whole")
    assert list(stage.files) == ["out.json"]
    assert (stage.path / "notes.txt").read_text() == "mine"
    assert [path.read_text() for path in tmp_path.glob("kept/*/stages/only-*/half.json")] == ["half"]


def test_a_stages_seconds_add_up_its_attempts(tmp_path, monkeypatch):
    def stopped(folder):
        raise RunError

    monkeypatch.setattr(stage_cache, "time", SimpleNamespace(perf_counter=iter([0, 5, 100, 107]).__next__))
    with pytest.raises(RunError):
        StageCache(StageFolders(tmp_path)).obtain("only", {}, [], stopped)
    assert only(tmp_path, {}).seconds == 12


def test_a_stage_from_a_later_version_is_refused(tmp_path):
    manifest = only(tmp_path, {}).path / "stage.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="newer version"):
        only(tmp_path, {})


def test_another_runs_stage_is_copied_only_if_it_is_finished_whole_and_the_same(tmp_path):
    other = tmp_path / "other"
    kept, unfinished, damaged = (only(other, value_entries({"n": n}), f"theirs {n}") for n in range(3))
    (unfinished.path / "stage.json").unlink()
    (damaged.path / "out.json").write_text("theirs 9")
    asked = [only(tmp_path / "own", value_entries({"n": n}), "ours", reuse=other) for n in range(4)]
    shutil.rmtree(other)
    assert list(map(output, asked)) == ["theirs 0", "ours", "ours", "ours"]
    assert asked[0].digest == kept.digest


def test_the_only_copy_of_a_reused_stages_file_may_be_in_the_folder_that_it_is_copied_to(tmp_path):
    theirs = only(tmp_path / "other", {}, "trained")
    shutil.copytree(tmp_path / "other", tmp_path / "own", ignore=shutil.ignore_patterns("stage.json"))
    (theirs.path / "out.json").unlink()
    assert output(only(tmp_path / "own", {}, "again", reuse=tmp_path / "other")) == "trained"


def test_a_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    reads = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    large = tmp_path / "large"
    large.write_bytes(bytes(9 << 20))

    def digest():
        digests = FileDigests(tmp_path / "digests.json")
        found = digests.of(large)
        digests.save()
        return found

    first = digest()
    assert (digest(), len(reads)) == (first, 1)
    status = large.stat()
    large.write_bytes(b"x" * (9 << 20))
    os.utime(large, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest() != first
