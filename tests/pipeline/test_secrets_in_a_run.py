"""Secrets given in every way at once, to real runs."""

import gzip
import json
import subprocess
import sys
import zipfile

from support.files import ROOT
from support.runs import ONE_CELL, as_a_user
from support.wandb_files import offline_runs, records

MARK = "Zq7secret"
OWN_CODE = '''
import sys

from ninefold import Answer, HarnessModule, McpEnv


class Careless(McpEnv):
    """Its errors quote all that it was given."""

    def __init__(self, server, environment, **given):
        super().__init__([sys.executable, server], environment=environment)
        self.given = [environment, given]

    def generate(self, rng, level):
        return {"prompt": f"Say {rng.randrange(10**6)}."}

    def verify(self, task, state):
        if state["reply"] not in ("Said.", ""):
            raise ConnectionError(f"no answer for {self.given}")
        return state["reply"] == "Said."

    def solve(self, task, care):
        yield Answer("Said.")


class Module(HarnessModule):
    def __init__(self, password):
        self.password = password
'''
PYTHON_CALL = """
import logging, sys, ninefold
logging.basicConfig(level=logging.INFO)
print(ninefold.run(*sys.argv[1:]))
"""


def contents(path):
    data = path.read_bytes()
    yield data
    if data.startswith(b"\x1f\x8b"):
        yield gzip.decompress(data)
    if data.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    if path.suffix == ".wandb":
        yield from (record.SerializeToString() for record in records(path))


def test_no_file_or_output_of_a_run_has_a_secret_and_changing_them_redoes_nothing(tmp_path, endpoint, long_trial):
    (tmp_path / "careless.py").write_text(OWN_CODE)
    endpoint.reply = lambda request: "Something else."

    def run(launcher, version, steps):
        def secret(name):
            return f"{MARK}-{name}-{version}"

        def url(name, address="https://service.invalid/v1"):
            return address.replace("//", f"//me:{secret(name)}@") + f"?api_key={secret(name + '-query')}"

        words = ["experiment=smoke", "run_dir=run", *ONE_CELL, "stages=[sft,experts]", "sft.steps=${oc.env:STEPS}"]
        words += ["domains.general.env=own", "domains.general.max_tokens=24", "domains.general.experts.max.steps=1"]
        words += ["domains.general.levels=[1]", "domains.general.sft_levels=[1]"]
        words += ["+envs.own._target_=careless.Careless", f"+envs.own.server={ROOT}/tests/notes_server.py"]
        words += ["+envs.own.account=${oc.env:HANDLE}", "+envs.own.header='Bearer ${envs.own.account}'"]
        words += [f"+envs.own.api_key={secret('literal')}", f"+envs.own.environment.ACCOUNT={secret('mcp')}"]
        words += [f"+envs.own.search={url('env')}", f"judge.url={url('judge')}", f"sandbox.url={url('sandbox')}"]
        words += ["+harness.modules.m._target_=careless.Module", f"+harness.modules.m.password={secret('module')}"]
        words += ["teacher.model=big", f"teacher.url={url('teacher', endpoint.url)}", "teacher.episodes=2"]
        variables = {name: secret(name) for name in ("HANDLE", "OPENAI_API_KEY", "WANDB_API_KEY")}
        user = as_a_user(tmp_path, STEPS=str(steps), WANDB_MODE="offline", **variables)
        done = subprocess.run([sys.executable, *launcher, *words], capture_output=True, **user)
        assert done.returncode == 0, done.stderr
        assert MARK not in done.stdout + done.stderr
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert [path for path in files if any(MARK.encode() in data for data in contents(path))] == []
        assert MARK not in str(files)
        return done.stderr, {path.name for path in (tmp_path / "run" / "stages").glob("*-*") if path.is_dir()}

    log, stages = run(["-m", "ninefold", "run"], 1, steps=2)
    assert "no answer for [{'ACCOUNT': '<secret>'}, {'account': '${oc.env:HANDLE}'" in log
    assert f"{MARK}-teacher-query-1" in endpoint.requests[-1]["path"]
    assert {"sft", "expert-general-max"} <= {stage for stage, *_ in offline_runs(tmp_path / "run")}

    log, same = run(["-c", PYTHON_CALL], 2, steps=2)
    assert (same, "has changed" in log) == (stages, False)

    _, more = run(["-c", PYTHON_CALL], 3, steps=3)
    assert any(name.startswith("sft-") for name in more - stages)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["sft"]["steps"] == 3
