"""Whatever is done to a run folder between runs, no user's file and no last copy of any weights is lost."""

import contextlib
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ninefold.core.errors import InputError
from ninefold.pipeline.run_folder.pruning import PruneConfig, prune
from support.toy_runs import WEIGHTS, Toy, expected_weights, run_toy, without_reports

CHOICES = {
    "sft": [0, 1],
    "expert": [0, 1, 2],
    "student": [0, 1, None],
    "exam": [0, 1],
    "price": [0.0, 1.0, 2.0],
    "efforts": [("max", "low"), ("max",)],
}
RECORDS = ("stage.json", "fingerprint.json", "files.json", "last_config.json")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(changes):
    """The process dies at this change to the disk. A write is left half done, and no `finally` clause can tidy up."""

    def fatal(function, written=None):
        def call(*arguments, **options):
            nonlocal changes
            changes -= 1
            if changes >= 0:
                return function(*arguments, **options)
            if changes == -1 and written is not None:
                function(*arguments, **options)
                os.truncate(arguments[written], os.path.getsize(arguments[written]) // 2)
            raise Killed

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "symlink"):
            patch.setattr(os, name, fatal(getattr(os, name)))
        patch.setattr(shutil, "copyfile", fatal(shutil.copyfile, written=1))
        patch.setattr(Path, "write_text", fatal(Path.write_text, written=0))
        yield


class User:
    """Does at random what users do to a run folder, and checks each thing that Ninefold then does to it."""

    def __init__(self, home, seed):
        self.rng = random.Random(seed)
        self.home = home
        self.run_dir = home / "run"
        self.reuse = None
        self.toy = Toy(repeatable=seed % 2 == 0)
        self.history = []
        self.marks = 0

    def act(self):
        acts = [self.run] * 3 + [self.change_a_key, self.add_a_file, self.run_and_be_killed] * 2
        acts += [self.edit_a_file, self.damage_a_file, self.prune_by_hand, self.prune, self.copy_the_run]
        act = self.rng.choice(acts)
        self.history.append(act.__name__)
        act()

    def run(self):
        with self.nothing_lost():
            run_toy(self.run_dir, self.toy, self.reuse)
        shown = {"export": self.run_dir / "export"}
        for path in self.run_dir.glob("experts/general-*"):
            # With no stage left of that name, nothing says that a copied folder is not the user's own.
            if path.is_symlink() or any(self.run_dir.glob(f"stages/expert-{path.name}-*")):
                shown[f"expert-{path.name}"] = path
        found = {name: (path / WEIGHTS).read_text() for name, path in shown.items() if (path / WEIGHTS).exists()}
        expected = expected_weights(self.toy)
        products = {"export"} if "export" in expected else expected.keys() - {"sft"}
        assert products <= found.keys() <= expected.keys(), self.history
        for name, text in found.items():
            assert text == expected[name] if self.toy.repeatable else text.endswith(" end"), self.history
        with self.nothing_lost():
            assert run_toy(self.run_dir, self.toy, self.reuse) == [], self.history

    def run_and_be_killed(self):
        self.change_a_key()
        with self.nothing_lost(), killed_after(self.rng.randrange(self.rng.choice([30, 200]))):
            run_toy(self.run_dir, self.toy, self.reuse)

    def prune(self):
        keep = self.rng.choice(["all", "all", "current", "experts", "export"])
        promised = {"all": None, "export": ["export"]}.get(keep, ["export", "experts"])
        changes = self.rng.choice([1000, self.rng.randrange(30)])
        with self.nothing_lost(promised), killed_after(changes), contextlib.suppress(InputError):
            prune(PruneConfig(str(self.run_dir), keep))

    def change_a_key(self):
        key = self.rng.choice(list(CHOICES))
        self.toy = replace(self.toy, **{key: self.rng.choice(CHOICES[key])})

    def add_a_file(self):
        folders = [path for path in (self.run_dir, *self.paths()) if path.is_dir()]
        folder = self.rng.choice(self.rng.choice([folders, [path for path in folders if "stages" not in path.parts]]))
        name = self.rng.choice(["README.md", ".git/HEAD", "model.gguf", "best/model.safetensors", "scores.json"])
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(self.mark())

    def edit_a_file(self):
        """What only serves to resume, or to tell stages apart, is Ninefold's to replace."""
        files = [path for path in self.files() if "checkpoints" not in path.parts and path.name not in RECORDS]
        files = [path for path in files if not path.name.startswith(".") and path.name != "lock"]
        files = self.rng.choice([files, [path for path in files if "stages" not in path.parts]])
        for path in self.rng.sample(files, min(1, len(files))):
            path.write_text(self.mark())

    def damage_a_file(self):
        path = self.rng.choice(self.files())
        os.truncate(path, 0 if path.read_text().startswith("mine") else path.stat().st_size // 2)

    def prune_by_hand(self):
        pattern = self.rng.choice([f"*/model/{WEIGHTS}", "*/model", "*-*", "*/stage.json"])
        share = self.rng.choice([0.3, 1])
        for path in sorted((self.run_dir / "stages").glob(pattern)):
            if self.rng.random() < share:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def copy_the_run(self):
        """As `cp -r` or `cp -rL` does; or else a new run reuses this one."""
        old = self.run_dir
        self.run_dir = self.home / f"run-{len(self.history)}"
        way = self.rng.choice(["links", "no links", "no links", "reuse"])
        if way == "reuse":
            self.reuse = old
            before = self.contents(old)
            self.run()
            assert self.contents(old) == before, self.history
            return
        for link in [path for path in old.rglob("*") if not path.exists()]:
            link.unlink()
        shutil.copytree(old, self.run_dir, symlinks=way == "links")

    def mark(self):
        self.marks += 1
        return f"mine {self.marks}"

    def paths(self):
        return sorted(path for path in self.run_dir.rglob("*") if "kept" not in path.parts)

    def files(self):
        return [path for path in self.paths() if path.is_file()]

    def contents(self, folder):
        found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
        return {path.relative_to(folder): path.read_text() for path in found if path.exists()}

    @contextlib.contextmanager
    def nothing_lost(self, weights_in=None):
        """Unless `weights_in` names the folders whose weights must stay, all must."""
        before = self.contents(self.run_dir)
        yield
        after = self.contents(self.run_dir)
        texts = set(after.values())
        for path, text in before.items():
            is_weights = text.startswith("weights ") and path.name == WEIGHTS
            if text.startswith("mine") or (is_weights and (weights_in is None or path.parts[0] in weights_in)):
                assert text in texts, (path, self.history)
            if path.parts[0] == "export" and path.name in ("README.md", "HEAD", "model.gguf"):
                assert after.get(path) == text, (path, self.history)


@pytest.mark.parametrize("first_seed", range(4))
def test_no_users_file_and_no_last_copy_of_weights_is_ever_lost(tmp_path, monkeypatch, thorough, first_seed):
    without_reports(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for seed in range(first_seed, 200 if thorough else 12, 4):
        user = User(tmp_path / str(seed), seed)
        user.run()
        for _ in range(25):
            user.act()
        user.run()
        shutil.rmtree(user.home)
