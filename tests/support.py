"""Small models, scripted policies and hand-made rollouts for the tests."""

import functools
import itertools
import json
import os
import random
import subprocess
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold import composing, seeds
from ninefold.config import Config
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Answer, Call, Task, Verdict
from ninefold.errors import InputError
from ninefold.harnesses.demonstrations import Demonstrator
from ninefold.harnesses.dialogue import Dialogue
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.scratch_tokenizer import byte_codec
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.desk import Desk
from ninefold.preflight import prepare
from ninefold.rl.policy.checkpoint import weights_of
from ninefold.rl.policy.decoder import is_hybrid
from ninefold.rl.policy.lora import Lora, LoraConfig
from ninefold.rl.policy.model import Policy, PolicySpec
from ninefold.rl.policy.packing import Row
from ninefold.rl.rollout.cache import TreeCache
from ninefold.rl.rollout.engine import Completion
from ninefold.rl.rollout.hybrid_cache import HybridCache
from ninefold.rl.rollout.stock_engine import StockEngine
from ninefold.rl.rollout.tree_engine import TreeEngine
from ninefold.rl.rollout.types import Limits, Rollout, Stop

ROOT = Path(__file__).parent.parent
GENERATED = [name for name in FAMILIES if name not in ("harbor", "cuda_kernel")]
TINY = ["reasoning", "relay", "repair"]
EMBEDDED = [*TINY, "research", "analysis", "gym", "hr", "legal", "finance", "writing"]
# For tests that need a run but not the whole grid.
ONE_CELL = ["grid.domains=[general]", "grid.efforts=[max]", "sft.steps=2", "rollout.actors=1"]
HERMES = Harness("plain", "You get tasks done.")
_HYBRID = {"kv_lora_rank": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODEL_SIZES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "k3_mini": {"num_hidden_layers": 3, "layers_per_block": 2, "head_dim": 16, "moe_latent_size": 32, **_HYBRID},
    "kimi_linear": {
        **{"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 16, "linear_num_heads": 2},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4},
        **{"pad_token_id": None, **_HYBRID},
    },
}
PLAIN_SIZES = {
    "gemma2": {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0, "pad_token_id": None},
    "gpt2": {"n_inner": 64},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"pad_token_id": None},
}


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file ../shared/data/{name} is absent")
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def compose(*overrides, experiment="smoke"):
    return composing.compose("recipe", Config, [f"experiment={experiment}", *overrides])


@functools.cache
def smoke_plan():
    return prepare(compose())


def codec():
    return smoke_plan().base.codec


def as_a_user(home, **variables):
    """Options for a process whose user has no wandb login and no model hub."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "RAY_"))}
    # Each new home would compile the kernels again.
    env |= {"HOME": str(home), "XDG_CACHE_HOME": str(ROOT / ".test_cache"), "HF_HUB_OFFLINE": "1", **variables}
    return {"cwd": home, "env": env, "stdin": subprocess.DEVNULL, "text": True}


def command(*words, cwd, python=sys.executable):
    return subprocess.run([python, "-m", "ninefold", *map(str, words)], capture_output=True, **as_a_user(cwd))


def model_config(family="llama", vocabulary=32, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    return AutoConfig.for_model(family, vocab_size=vocabulary, **sizes | (MODEL_SIZES | PLAIN_SIZES)[family] | changes)


def random_weights(config, seed=0):
    torch.manual_seed(seed)
    return weights_of(AutoModelForCausalLM.from_config(config))


def make_policy(family="llama", vocabulary=32, seed=0, precision="fp64", quantize=True, head_rows=None, **spec):
    config = model_config(family, head_rows or vocabulary)
    spec = {"fast_path": family in MODEL_SIZES} | spec
    policy = Policy(PolicySpec(config, vocabulary, quantize, precision, **spec))
    policy.load(random_weights(config, seed))
    return policy


def make_lora(config):
    base = SimpleNamespace(config=config, codec=codec(), weights=lambda: random_weights(config))
    return Lora(LoraConfig(rank=2, alpha=4), base, "base", 0)


def grouped_rows():
    """Two groups with long prompts, whose members also share starts, repeat each other and skip observations."""
    rng, rows = random.Random(0), []
    for _ in range(2):
        prompt = rng.choices(range(32), k=40)
        replies = [rng.choices(range(2), k=rng.randint(1, 12)) for _ in range(5)]
        for reply in [*replies, replies[0]]:
            trained = [40 + index for index in range(len(reply)) if index % 5 < 3]
            rows.append(Row(prompt + reply, trained, [rng.gauss() for _ in trained], [-3.5] * len(trained)))
    return rng.sample(rows, len(rows))


def fixed_policy(logits, vocabulary=None):
    """A policy whose head gives these logits whatever it has read."""
    policy = make_policy(vocabulary=vocabulary or len(logits), head_rows=len(logits))
    row = torch.tensor(logits, dtype=torch.float64)
    policy.network.logits = lambda features: row.expand(len(features), -1)
    return policy


def make_engine(policy, stop_ids=(), cache_tokens=10_000, record_routes=False, states=64):
    if not policy.spec.fast_path:
        return StockEngine(policy, stop_ids)
    spec = policy.spec
    cache = HybridCache(spec, cache_tokens, states) if is_hybrid(spec.config) else TreeCache(spec, cache_tokens)
    return TreeEngine(policy, stop_ids, cache, record_routes)


def after_steps(count):
    """Tells `play` to pause after this many engine steps."""
    steps = itertools.count()
    return lambda: next(steps) == count


def make_task(env="reasoning", level=1, seed=0):
    return FAMILIES[env].generate(seeds.stream("test", seed), level)


def require(env):
    """Skips where a system package is missing. CI installs them all, so there it fails."""
    try:
        FAMILIES[env].open(make_task(env)).close()
    except InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def solved(task, care=1.0, families=FAMILIES, route=None):
    """The environment, after the scripted solver has been through it. `route` makes each call in its place."""
    family = families[task.env]
    env, solution = family.open(task), family.solve(task, care)
    action = next(solution)
    while not isinstance(action, Answer):
        action = solution.send(route(env, action) if route else env.call(action))
    env.submit(action.text)
    return env


def verdict(task, env):
    return FAMILIES[task.env].verify(task, json.loads(json.dumps(env.snapshot())))


def make_rollout(task=None, harness=HERMES, group=0, seed=0, temperature=1.0, **limits):
    limits = Limits(**{"max_tokens": 500, "max_context": 2000} | limits)
    return Rollout(task or make_task(), harness, "general", "max", "Go.", limits, group, seed, temperature)


def demonstration(task, harness=HERMES, habits=(), window=2000):
    return Demonstrator(codec(), window).demonstrate(FAMILIES[task.env], task, harness, "Go.", 1.0, habits)


def solution(task):
    """The tokens that a policy would sample to pass the task."""
    (segment,) = demonstration(task)
    return [segment.tokens[position] for position in segment.sampled]


class Seat:
    """The agent's seat under a harness, with a token for each byte."""

    def __init__(self, harness=HERMES, env="repair", window=100_000, files=None):
        self.env, self.state = FAMILIES[env].open(make_task(env)), HarnessState()
        if files is not None:
            self.env.files.texts = dict(files)
        self.dialogue = Dialogue(Desk(harness, self.env, self.state, window), byte_codec(), "Go.", [])
        self.dialogue.begin("The task.")

    def say(self, *pieces):
        self.dialogue.segment.add(byte_codec().turn(pieces), Kind.ANSWER)
        return [result.text for result in self.dialogue.advance()]

    def calls(self, *calls):
        return self.say(*FORMATS[self.dialogue.desk.harness.format].render(calls))

    def call(self, name, /, **arguments):
        return "".join(self.calls(Call(name, arguments)))

    @property
    def context(self):
        return byte_codec().text(self.dialogue.segment.tokens)


def ended(score=1.0, length=3, key="task", level=1, harness=HERMES, group=0, stop=Stop.FINISHED, **limits):
    """A rollout that is over, with `length` sampled tokens. A score of None is a crash."""
    rollout = make_rollout(Task("reasoning", key, key, {}, level), harness, group, **limits)
    rollout.segments = [Segment([1] + [2] * length, [0] + [Kind.ANSWER] * length, [-1.0] * length, [1] * length)]
    rollout.stop, rollout.verdict = (Stop.CRASHED, None) if score is None else (stop, Verdict(score, "given"))
    return rollout


class ScriptedEngine:
    """Says each request's script, one token a step."""

    def __init__(self, *scripts, stop_ids=None):
        self._scripts, self._running = [deque(script) for script in scripts], []
        self._stop_ids = stop_ids or codec().stop_ids

    def submit(self, request):
        self._running.append((request, Completion(request.id)))

    def step(self):
        finished = []
        for request, completion in list(self._running):
            completion.tokens.append(self._scripts[request.id].popleft())
            completion.logprobs.append(-0.5)
            completion.versions.append(1)
            if completion.tokens[-1] in self._stop_ids or len(completion.tokens) >= request.max_tokens:
                self._running.remove((request, completion))
                finished.append(completion)
        return finished

    def abort(self):
        unfinished, self._running = self._running, []
        return [completion for _, completion in unfinished]


def write_harbor_task(folder, word="hello", **changes):
    files = {
        "instruction.md": f"Make greet() in /app/greeting.py return {word}.",
        "task.toml": "[verifier]\ntimeout_sec = 60\n[environment]\nmemory_mb = 1024\n",
        "environment/Dockerfile": "# A comment.\nFROM python:3.13-slim\nWORKDIR /app\nCOPY greeting.py .\n",
        "environment/greeting.py": "def greet():\n    return None\n",
        "solution/solve.sh": f"#!/bin/bash\nsed -i \"s/None/'{word}'/\" greeting.py\n",
        "tests/test.sh": f"[ \"$(python -c 'import greeting; print(greeting.greet())')\" = {word} ]\n"
        "echo $((1 - $?)) >/logs/verifier/reward.txt\n",
    }
    for path, text in (files | changes).items():
        if text is not None:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    return folder
