"""What a harness presents for a task, as text."""

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace

from ninefold import seeds
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Task
from ninefold.errors import InputError
from ninefold.harnesses.demonstrations import Demonstrator, Unfit
from ninefold.harnesses.dialogue import Dialogue
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.sampler import SAMPLED, Sampler, SamplerConfig
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.scratch_tokenizer import byte_codec
from ninefold.harnesses.tools.desk import Desk
from ninefold.harnesses.tools.toolbox import check_names

_EFFORT = "(the effort message)"
_WINDOW = 1 << 20


def present(reference: str, form: str, seed: int, task: Task, modules: Collection[str], *, solved: bool) -> str:
    """`solved` adds the scripted solver's turns. The window is so large that nothing is cut or compacted."""
    family, codec = FAMILIES[task.env], byte_codec()
    with contextlib.closing(family.open(task)) as env:
        if reference == SAMPLED:
            harness = Sampler(SamplerConfig(), [env.tools]).draw(seeds.stream(seed, "show"), form)
        else:
            harness = load_harness(reference, "harness")[form]
        if missing := [name for name in harness.modules if name not in modules]:
            raise InputError(f"modules: {reference} needs +modules.{missing[0]}._target_=MODULE.NAME")
        harness = replace(harness, modules=tuple(dict.fromkeys([*harness.modules, *modules])))
        dialogue = Dialogue(Desk(harness, env, HarnessState(), _WINDOW, task.system), codec, _EFFORT, [])
        check_names(harness, [env.tools])
        dialogue.begin(task.prompt)
    try:
        demonstrator = Demonstrator(codec, _WINDOW)
        (segment, *_) = demonstrator.demonstrate(family, task, harness, _EFFORT, 1.0) if solved else dialogue.segments
    except Unfit as error:
        raise InputError(f"solved: {error}") from error
    turns = itertools.groupby(segment.tokens, codec.stop_ids.__contains__)
    text = "\n\n".join(codec.text(list(tokens)) for is_end, tokens in turns if not is_end)
    return f"=== {harness.name} / {harness.style} / {task.env}\n{text}\n"
