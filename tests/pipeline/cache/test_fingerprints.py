"""Which changes redo which stages, and what the log says of them."""

import importlib
import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from ninefold.cli import composing
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import Target
from ninefold.envs.custom.family import UserFamily
from ninefold.pipeline import runner
from ninefold.pipeline.cache import versions
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config
from support.files import write_jsonl
from support.pretrained import pretrained
from support.toy_runs import without_reports

SMALL = ["experiment=full", "run_dir=run", "grid.efforts=[max]", "wandb.mode=disabled", "precision=fp32"]
SMALL += ["harness.train=[sampled]", "harness.sampler.dialects=8", "harness.sampler.held_out_dialects=4"]
ROWS = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(30)]
GENERAL = ["grid.domains=[general]", "data.general=rows.jsonl"]
REWARD = ["+envs.own.reward._target_=my_reward.score", "domains.general.env=own"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture
def rerun(home, monkeypatch, caplog):
    """Runs the pipeline with builds that write a line. Returns each stage that was built, with the log's reason."""

    def write(folder):
        (folder / "model").mkdir()
        (folder / "model/model.safetensors").write_text(folder.name)

    obtain = StageCache.obtain
    monkeypatch.setattr(StageCache, "obtain", lambda *given: obtain(*given[:-1], write))
    monkeypatch.setattr(runner, "_result_rows", lambda *_: [])
    monkeypatch.setattr("ninefold.rl.training.tracking.Tracker._start", lambda *_: None)
    without_reports(monkeypatch)
    caplog.set_level("INFO", "ninefold")
    pretrained(Path("model"))
    write_jsonl(Path("rows.jsonl"), ROWS)

    def run(*words):
        caplog.clear()
        runner.run(prepare(composing.compose("recipe", Config, [*SMALL, "model=model", *words])))
        lines = re.findall(r"\[\d+/\d+\] ([\w-]+)(?:: )?(.*)", caplog.text)
        return {name: status.removeprefix("redone, because ") for name, status in lines if status != "already done"}

    return run


def test_precision_counts_as_it_is_resolved(rerun, monkeypatch):
    monkeypatch.setattr("ninefold.rl.models.hardware.has_fast_bf16", lambda _: False)
    every = rerun(*GENERAL)
    assert rerun(*GENERAL, "precision=auto") == {}
    monkeypatch.setattr("ninefold.rl.models.hardware.has_fast_bf16", lambda _: True)
    redone = rerun(*GENERAL, "precision=auto")
    assert (redone.keys(), redone["sft"]) == (every.keys(), 'precision: "fp32" -> "bf16"')


def test_unrounded_activations_redo_only_what_is_quantised(rerun):
    after = [*GENERAL, "quant=after", "stages=[sft]"]
    rerun(*after)
    assert rerun(*after, "quant_activations=mxfp8") == {}
    redone = rerun(*after, "quant_activations=none")
    assert redone["export"] == redone["eval-sft"] == 'quant_activations: "mxfp8" -> "none"'
    assert "sft" not in redone


def test_moving_things_and_settings_that_decide_nothing_redo_nothing(rerun):
    Path("data/corpus").mkdir(parents=True)
    Path("data/corpus/sums.md").write_text("\n\n".join(f"{n} + 1 is {n + 1}." for n in range(30)))
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "corpus": "corpus"} for n in range(30)]
    write_jsonl(Path("data/rows.jsonl"), rows)
    Path("data/own.yaml").write_text("base: hermes\nprompt: Be exact.")
    assert rerun("grid.domains=[general]", "data.general=data/rows.jsonl", "harness.train=[data/own.yaml,sampled]")
    for name in ("data", "model", "run"):
        Path(name).rename(f"{name}2")
    Path("model2/README.md").write_text("A model card.")
    moved = ["grid.domains=[general]", "domains.general.file=data2/rows.jsonl"]
    moved += ["harness.train=[data2/own.yaml,sampled]"]
    moved += ["model=model2", "run_dir=run2", "price.output=2", "rollout.call_timeout=9", "checkpoint.keep=1"]
    moved += ["hardware.host_gb=500", "hardware.gpu_gb=80"]
    assert rerun(*moved) == {}
    Path("data2/corpus/sums.md").rename("data2/corpus/titled_otherwise.md")
    assert "domains.general.file (data2/rows.jsonl) has changed" in rerun(*moved).values()


def test_raising_max_tokens_leaves_the_cold_start(rerun):
    rerun(*GENERAL)
    redone = rerun(*GENERAL, "domains.general.max_tokens=4096")
    assert "sft" not in redone
    assert "domains.general.max_tokens: 1024 -> 4096" in redone["budgets-general"]


def test_a_setting_or_a_fix_redoes_only_the_stages_that_it_decides(rerun, monkeypatch):
    words = ["grid.domains=[general,agents]", "data.general=rows.jsonl", "domains.agents.env=relay"]
    words += ["domains.agents.levels=[1]", "domains.agents.sft_levels=[1]"]
    rerun(*words)
    redone = rerun(*words, "rl.optim.momentum=0.5")
    assert redone["expert-agents-max"] == "rl.optim.momentum: 0.9 -> 0.5"
    assert redone["trajectories-agents-max"] == "its input expert-agents-max has changed"
    assert not {"sft", "budgets-agents", "eval-sft"} & redone.keys()
    assert rerun(*words, "relay.away=0.5")["sft"] == "relay.away: 0.15 -> 0.5"
    monkeypatch.setitem(versions.GRADERS, "relay", ["it reads replies"])
    redone = rerun(*words)
    assert redone["budgets-agents"] == "the relay grader was fixed (it reads replies)"
    assert not {"sft", "budgets-general", "expert-general-max"} & redone.keys()


def test_another_held_out_file_redoes_only_evaluations(rerun):
    for first in (100, 200):
        write_jsonl(Path("test.jsonl"), [{"question": f"What is {n} - 0?", "answer": n} for n in (first, first + 1)])
        redone = rerun(*GENERAL, "domains.general.held_out=test.jsonl")
    assert {name.partition("-")[0] for name in redone} == {"eval"}


def test_an_imported_helper_counts_and_a_secret_does_not(rerun, monkeypatch, caplog):
    Path("my_reward.py").write_text("import my_helper\ndef score(task, reply, key): return my_helper.same(task, reply)")
    Path("my_helper.py").write_text("def same(task, reply): return reply == task['answer']")
    words = [*GENERAL, *REWARD, "+envs.own.reward.key=${oc.env:MY_KEY}"]
    monkeypatch.setenv("MY_KEY", "sk-first-0123456789")
    rerun(*words)
    monkeypatch.setenv("MY_KEY", "sk-second-0123456789")
    assert rerun(*words) == {}
    assert "0123456789" not in caplog.text
    assert not [path for path in Path("run").rglob("*.json*") if "-0123456789" in path.read_text()]
    Path("my_helper.py").write_text("def same(task, reply): return reply.strip() == task['answer']")
    with pytest.raises(InputError, match=r"my_helper.py: was edited after it was imported"):
        rerun(*words)
    importlib.reload(sys.modules["my_helper"])
    assert rerun(*words)["budgets-general"].startswith("my_helper.py (in envs.own.reward) has changed")
    redone = rerun(*words, "rollout.call_timeout=900")
    assert redone["eval-base"] == "rollout.call_timeout: 300.0 -> 900.0"


def identity(name, **arguments):
    importlib.invalidate_caches()
    return Target("envs.own", {"_target_": name, **arguments}, called=True).fingerprint


def changed(before, after):
    return {key.removesuffix(" (in envs.own)") for key in before | after if before.get(key) != after.get(key)}


def test_a_modules_imports_are_followed_into_the_users_files_and_no_further(home):
    files = {
        "my_package/__init__.py": "",
        "my_package/reward.py": "import re, numpy\nfrom . import near\ndef score(task, reply, tool):\n import my_late",
        "my_package/near.py": "from .deep.limits import LIMIT",
        "my_package/deep/limits.py": "LIMIT = 1",
        "my_late.py": "raise SystemExit",
        "servers/server.py": "import sibling",
        "servers/sibling.py": "A = 1",
    }
    for name, text in {**files, "my_package/unused.py": ""}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = identity("my_package.reward.score", tool=["python", "servers/server.py"])
    assert changed(before, {}) == {"envs.own._target_", "envs.own.tool"} | {n.removeprefix("servers/") for n in files}
    shutil.move("servers", "moved")
    Path("my_package/near.py").write_text("# Only a comment is new.\nfrom .deep.limits import LIMIT")
    Path("my_package/deep/limits.py").write_text("LIMIT = 2")
    importlib.reload(sys.modules["my_package.deep.limits"])
    after = identity("my_package.reward.score", tool=["python", "moved/server.py"])
    assert changed(before, after) == {"my_package/deep/limits.py"}


@pytest.mark.parametrize("command", ["my_server.py", "-m my_server"])
def test_the_server_that_an_mcp_environment_starts_counts(home, command):
    def environment(server):
        Path("my_server.py").write_text(server)
        importlib.invalidate_caches()
        return UserFamily("own", Target("envs.own", {"_target_": "my_env.Own"})).fingerprint

    start = f"lambda self: McpEnv.__init__(self, ['python', *{command.split()}])"
    Path("my_env.py").write_text(f"from ninefold import McpEnv\nclass Own(McpEnv): __init__ = {start}")
    assert changed(environment("A = 1"), environment("A = 2")) == {"my_server.py"}


@pytest.mark.parametrize(
    "setting",
    [
        "pathlib.Path('data/easy{}.jsonl')",
        "omegaconf.OmegaConf.create(dict(limits=[{}]))",
        "pandas.DataFrame([{}])",
        "string.Template('say {}')",
        "collections.deque([{}])",
        "re.compile('a{}').search",
        "operator.itemgetter({})",
        "[0, min, max][{}]",
        "argparse.Namespace(limit={})",
        "dataclasses.make_dataclass('Own', ['limit'], slots=True, namespace=dict(__module__='__main__'))({})",
        "pydantic.create_model('Own', limit=(int, {}), __module__='__main__')",
    ],
)
def test_a_scripts_global_counts_whatever_its_type(home, monkeypatch, setting):
    def script(value):
        monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        library = re.match(r"\w*", setting)[0] or "re"
        exec(f"import {library}\nOWN = {setting.format(value)}\ndef score(task, reply): return OWN", vars(module))
        return identity("__main__.score")

    assert changed(script(1), script(1)) == set()
    assert changed(script(1), script(2)) == {"the script's OWN"}


SCRIPT = """
import argparse, functools, re
import my_helper
from ninefold import Env, tool

options = argparse.Namespace(margin=1, out="runs/a")
API_KEY = "sk-first-0123456789"
LIMIT = 10
PATTERN = re.compile("a+")
STEPS = 100
seen = []

@functools.cache
def lengths_pass(reply, slack=0):
    return len(reply) < LIMIT + slack + options.margin

def score(task, reply):
    seen.append(API_KEY)
    return all(lengths_pass(part) for part in PATTERN.split(reply)) * my_helper.WEIGHT

class Own(Env):
    bonus = 0.5

    @tool
    def add(self, state, amount: int):
        "Add."

    def verify(self, task, state):
        return score(task, state["reply"]) * self.bonus
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("LIMIT = 10", "LIMIT = 11", "LIMIT"),
        ("a+", "b+", "PATTERN"),
        ("margin=1", "margin=2", "options.margin"),
        ("slack=0", "slack=1", "lengths_pass"),
        ("LIMIT + slack", "LIMIT - slack", "lengths_pass"),
        ("bonus = 0.5", "bonus = 0.6", "Own"),
        ("amount: int", "amount: str", "Own"),
        ("@tool", "@tool(name='plus')", "Own"),
        ("STEPS = 100", "STEPS = 200\n\n", None),
        ("runs/a", "runs/b", None),
        ("sk-first", "sk-second", None),
    ],
)
def test_of_a_script_only_what_the_target_uses_counts(home, monkeypatch, old, new, expected):
    def script(text):
        monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        exec(text, vars(module))
        return module

    Path("my_helper.py").write_text("WEIGHT = 1")
    first = script(SCRIPT)
    before = identity("__main__.Own")
    assert "my_helper.py" in changed(before, {})
    first.score({}, "what the checks before a run ask")
    assert identity("__main__.Own") == before
    script(SCRIPT.replace(old, new))
    assert changed(before, identity("__main__.Own")) == ({f"the script's {expected}"} if expected else set())
