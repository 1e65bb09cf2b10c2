"""`ninefold show harness=NAME`: the text that a model sees for a task under a harness."""

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.demonstrations import Demonstrator, SolverFailed
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.sampler import SAMPLED, HarnessSampler, SamplerConfig
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import check_names
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.moonvit import MoonViTFormat
from ninefold.rl.rollout.gateway.trial import first_prompt

_EFFORT = "(the effort message)"
# So large that nothing is cut or compacted.
_WINDOW = 1 << 20

_PICTURES = MoonViTFormat(VisionConfig.patch)


def render_harness(
    reference: str, form: str, seed: int, family: TaskFamily, task: Task, modules: Collection[str], *, solved: bool
) -> str:
    """Return the prompt as text, followed by the scripted solver's turns if `solved`."""
    renderer = byte_renderer(_PICTURES)
    with contextlib.closing(family.open(task)) as env:
        if reference == SAMPLED:
            harness = HarnessSampler(SamplerConfig(), [env.tools]).draw(seeds.stream(seed, "show"), form)
        else:
            harness = load_harness(reference, "harness")[form]
        if harness.program:
            if solved or env.tools != TerminalEnv.tools:
                raise InputError(f"harness: {reference} runs a program, so it needs env=repository and solved=false")
            return _text(harness, task, first_prompt(family, task, harness, renderer, _EFFORT, _WINDOW))
        missing = [name for name in harness.modules if name not in modules]
        if missing:
            raise InputError(f"modules: {reference} needs +modules.{missing[0]}._target_=MODULE.NAME")
        harness = replace(harness, modules=tuple(dict.fromkeys([*harness.modules, *modules])))
        tool_context = ToolContext(harness, env, HarnessState(), _WINDOW, task.system, task.earlier)
        agent_loop = AgentLoop(tool_context, renderer, _EFFORT, [])
        check_names(harness, [env.tools])
        agent_loop.begin(task.prompt)
    segments = agent_loop.segments
    if solved:
        if family.is_user_code and not family.can_solve(task):
            raise InputError(f"solved: {task.env} has no solver for this task")
        try:
            segments = Demonstrator(renderer, _WINDOW).demonstrate(family, task, harness, _EFFORT, 1.0)
        except SolverFailed as error:
            raise InputError(f"solved: {error}") from error
    return _text(harness, task, segments[0].tokens)


def _text(harness: Harness, task: Task, tokens: list[int]) -> str:
    renderer = byte_renderer(_PICTURES)
    turns = itertools.groupby(tokens, lambda token: token in renderer.stop_ids)
    text = "\n\n".join(renderer.text(list(turn)) for is_stop, turn in turns if not is_stop)
    return f"=== {harness.name} / {harness.style} / {task.env}\n{text}\n"
