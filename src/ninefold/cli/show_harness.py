"""What a harness presents for a task, as text."""

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Task
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.demonstrations import Demonstrator, SolverFailed
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.sampler import SAMPLED, HarnessSampler, SamplerConfig
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import check_names

_EFFORT = "(the effort message)"
_WINDOW = 1 << 20


def present(reference: str, form: str, seed: int, task: Task, modules: Collection[str], *, solved: bool) -> str:
    """`solved` adds the scripted solver's turns. The window is so large that nothing is cut or compacted."""
    family, renderer = FAMILIES[task.env], byte_renderer()
    with contextlib.closing(family.open(task)) as env:
        if reference == SAMPLED:
            harness = HarnessSampler(SamplerConfig(), [env.tools]).draw(seeds.stream(seed, "show"), form)
        else:
            harness = load_harness(reference, "harness")[form]
        if missing := [name for name in harness.modules if name not in modules]:
            raise InputError(f"modules: {reference} needs +modules.{missing[0]}._target_=MODULE.NAME")
        harness = replace(harness, modules=tuple(dict.fromkeys([*harness.modules, *modules])))
        agent_loop = AgentLoop(ToolContext(harness, env, HarnessState(), _WINDOW, task.system), renderer, _EFFORT, [])
        check_names(harness, [env.tools])
        agent_loop.begin(task.prompt)
    try:
        demonstrator = Demonstrator(renderer, _WINDOW)
        (segment, *_) = demonstrator.demonstrate(family, task, harness, _EFFORT, 1.0) if solved else agent_loop.segments
    except SolverFailed as error:
        raise InputError(f"solved: {error}") from error
    turns = itertools.groupby(segment.tokens, renderer.stop_ids.__contains__)
    text = "\n\n".join(renderer.text(list(tokens)) for is_end, tokens in turns if not is_end)
    return f"=== {harness.name} / {harness.style} / {task.env}\n{text}\n"
