"""Write a fast kernel for a PyTorch reference: 0 if wrong, 0.5 at the expert's time, and 1 at the hardware's limit."""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from ninefold.envs.coding.kernels import building, operators
from ninefold.envs.coding.kernels.operators import COPY, OPERATORS
from ninefold.envs.coding.terminal import TerminalEnv, text_files
from ninefold.envs.sandboxes.base import SandboxError, SandboxMissing, snapshot_files
from ninefold.envs.sandboxes.jail import has_program
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

_INPUTS = (("K * x", "x / K", "-K * x"), ("x + K * y", "K * x - y", "x * y / K"))
"""What the operator is applied to, at each level."""
_ALLOWED_INPUTS = [form.replace("K", digit) for form in itertools.chain(*_INPUTS) for digit in "23456789"]
_SHAPES = {"cpu": [512, 1024], "cuda": [16384, 4096]}
_LEAST_HEADROOM = 0.2


class KernelEnv(TerminalEnv):
    """A terminal with the reference, a blank kernel and a benchmark."""

    def __init__(self, task: Task) -> None:
        data = task.data
        reference = operators.reference_source(OPERATORS[data["operator"]], data["inputs"])
        files = {"reference.py": reference, data["deliverable"]: operators.starter_source(data["device"])}
        super().__init__(LOCAL_SHELLS.open(building.LIMITS, files))
        self._task = task

    @tool
    def bench(self) -> str:
        """Check and time the kernel."""
        return _judge(self._task, self.files.texts).reason


class Kernels(TaskFamily):
    """A row-wise operator, in C or in CUDA. Level 1 reads one array, and level 2 two."""

    domain = "coding"
    slow = True
    max_level = len(_INPUTS)
    words = tuple(OPERATORS)

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self._device = device

    def generate(self, rng: random.Random, level: int) -> Task:
        device = self._device
        operator = rng.choice(list(OPERATORS))
        form = rng.choice(_INPUTS[level - 1])
        inputs = form.replace("K", str(rng.randint(2, 9)))
        path = operators.file_name(device)
        prompt = (
            f"Make {path} compute what reference.py does, in fp32, as fast as you can. The arrays are rows by cols, in "
            f"row order. It must be right for any shape, and is timed on {_SHAPES[device][0]} by {_SHAPES[device][1]}. "
            f"It is built with `{building.COMPILERS[device]}`, gets one CPU thread, and may call only maths and memory "
            "functions."
        )
        data = {"operator": operator, "inputs": inputs, "device": device, "deliverable": path}
        return Task(self.name, f"{operator}({inputs})", prompt, data, level)

    def open(self, task: Task) -> KernelEnv:
        compiler = building.COMPILERS[self._device].split()[0]
        if not has_program(compiler):
            raise SandboxMissing(
                f"sandbox: {self.name} tasks need {compiler} in /usr/bin or /usr/local/bin; install it"
            )
        # It becomes Python that runs here, so a task file gets no say in it beyond the generator's choices.
        if task.data["inputs"] not in _ALLOWED_INPUTS:
            raise ValueError("`inputs` must be one that the generator writes")
        return KernelEnv(task)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return _judge(task, text_files(snapshot_files(snapshot)))

    def solve(self, task: Task, care: float) -> Solution:
        data = task.data
        yield Call("read", {"path": "reference.py"})
        new = operators.expert_source(OPERATORS[data["operator"]], data["inputs"], data["device"])
        yield Call("edit", {"path": data["deliverable"], "old": operators.starter_source(data["device"]), "new": new})
        yield Answer("Done.")


def reward(seconds: float, expert: float, limit: float) -> float:
    """Score a right kernel's time: 0.5 at the expert's, and 1 at the hardware's `limit`.

    Where the expert is nearly at the limit, noise would decide the score, so the gap is at least a fifth of its time.
    """
    headroom = max(expert - limit, _LEAST_HEADROOM * expert)
    return 1 / (1 + max(seconds - (expert - headroom), 0) / headroom)


@contextlib.contextmanager
def _sandbox_at_fault() -> Iterator[None]:
    """Wrap work on the built-in kernels, which fail only if the compiler or the sandbox does."""
    try:
        yield
    except building.KernelRejected as rejection:
        raise SandboxError(f"the expert's kernel fails here: {rejection}") from None


def _judge(task: Task, files: Mapping[str, str]) -> Verdict:
    """Build the agent's kernel, check it, and time it beside the expert's and a plain copy."""
    from ninefold.envs.coding.kernels.timing import measure  # It needs torch, which takes seconds to load.

    operator = OPERATORS[task.data["operator"]]
    inputs = task.data["inputs"]
    device = task.data["device"]
    names: dict[str, Any] = {}
    exec(operators.reference_source(operator, inputs), names)
    timed = functools.partial(measure, reference=names["reference"], shape=_SHAPES[device], device=device)
    with _sandbox_at_fault():
        baselines = [building.build(operators.expert_source(each, inputs, device), device) for each in (operator, COPY)]
    try:
        candidate = building.build(files.get(task.data["deliverable"], ""), device)
        times = timed([candidate, *baselines])
    except building.KernelRejected as rejection:
        if isinstance(rejection, building.KernelCrashed):
            with _sandbox_at_fault():
                timed(baselines)
        return Verdict(0.0, str(rejection))
    own, expert, limit = (f"{1000 * seconds:.2f} ms" for seconds in times)
    return Verdict(reward(*times), f"right, in {own}; the expert takes {expert} and a copy {limit}", correct=True)
