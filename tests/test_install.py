"""Each way of installing goes into a new environment, which borrows only the dependencies from this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.files import ROOT
from support.runs import ONE_CELL, command


def run(*words, cwd=None):
    return subprocess.run(list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def install(requirement, home):
    run(sys.executable, "-m", "venv", "--without-pip", home / "env")
    python = home / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", requirement)
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (python.parent / "monty").symlink_to(Path(sysconfig.get_path("scripts"), "monty"))
    package = Path(run(python, "-c", "import ninefold; print(ninefold.__file__)", cwd=home)).parent
    assert package.is_relative_to(site)
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return python, {path.relative_to(package): path.read_bytes() for path in files}


@pytest.fixture(scope="module", autouse=True)
def no_pythonpath():
    """It would put the checkout ahead of what is installed."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    leftovers = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "ninefold", symlinks=True, ignore=leftovers)


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", home, source)
    return install(next(home.glob("*.whl")), home)


def test_the_wheel_has_every_file_of_the_package(source, from_wheel):
    package = source / "src/ninefold"
    walked = os.walk(package, followlinks=True)
    paths = [Path(folder, name) for folder, _, names in walked for name in names if not name.endswith(".pyc")]
    assert from_wheel[1] == {path.relative_to(package): path.read_bytes() for path in paths}


def test_a_run_is_checked_from_a_wheel(from_wheel, tmp_path):
    done = command("check", "experiment=smoke", *ONE_CELL, cwd=tmp_path, python=from_wheel[0])
    assert done.returncode == 0, done.stderr
    assert "expert-general-max" in done.stdout


def test_smoke_runs_from_a_wheel_and_repeats_the_checkouts_results(from_wheel, smoke, tmp_path, long_trial):
    done = command("run", "experiment=smoke", "run_dir=run", cwd=tmp_path, python=from_wheel[0])
    assert done.returncode == 0, done.stderr
    assert done.stdout == smoke[1].stdout
    exported = "export/model.safetensors"
    assert (tmp_path / "run" / exported).read_bytes() == (smoke[0] / exported).read_bytes()


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_installs_the_same_files(source, from_wheel, tmp_path, long_trial):
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--quiet", "--message=test", cwd=source)
    assert install(f"git+{source.as_uri()}", tmp_path)[1] == from_wheel[1]


def test_a_clone_without_links_says_so(source, tmp_path):
    (tmp_path / "ninefold").mkdir()
    shutil.copy(source / "src/ninefold/__init__.py", tmp_path / "ninefold")
    (tmp_path / "ninefold/rl").write_text("../../rl")
    assert "no symbolic links" in command("--help", cwd=tmp_path).stderr
