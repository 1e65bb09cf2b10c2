"""Does a served export score what its run says? The official OpenAI client plays the run's own evaluation tasks.

    python -m benchmarks.served_scores runs/tiny-0 http://127.0.0.1:8000/v1

A request has only the messages, `tools` and `reasoning_effort`, so sampling is left to the export's defaults.
Tools and verifiers run here. The run's token caps are applied to each reply after it has come.
"""

import argparse
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, variance
from typing import Any

import openai
from omegaconf import OmegaConf

from ninefold.envs.types import Call, TaskFamily, ToolError
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.messages import Message
from ninefold.harnesses.prompts import system_prompt
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import HANDLERS, Toolbox, build_toolbox
from ninefold.harnesses.tools.truncation import truncate
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config
from ninefold.pipeline.plan import Plan
from ninefold.rl.rollout.prompts import Cell, Prompt
from ninefold.rl.rollout.types import Rollout

Json = dict[str, Any]
Ask = Callable[[list[Json], list[Json], str], Any]
"""Given messages, tools and an effort, returns the server's chat completion."""


@dataclass
class Outcome:
    """One episode's result."""

    task: str
    score: float = 0.0
    tokens: int = 0
    """Output tokens, as the server counts them."""
    failed: bool = False
    """Whether a request got an error, which ends the episode. `transformers serve` gives one for a malformed call."""


def asker(client: openai.OpenAI, model: str, *, effort_in_template: bool = False, greedy: bool = False) -> Ask:
    """Return the function that sends each request."""

    def ask(messages: list[Json], tools: list[Json], effort: str) -> Any:
        request: Json = {"model": model, "messages": messages, "reasoning_effort": effort}
        if tools:
            request["tools"] = tools
        if greedy:
            request["temperature"] = 0
        if effort_in_template:
            request["extra_body"] = {"chat_template_kwargs": {"reasoning_effort": effort}}
        return client.chat.completions.create(**request)

    return ask


def play(rollout: Rollout, family: TaskFamily, renderer: Renderer, ask: Ask) -> Outcome:
    """Play one episode, and verify its environment however it ends, as evaluation does."""
    task = rollout.task
    with closing(family.open(task)) as env:
        tool_context = ToolContext(rollout.harness, env, HarnessState(), rollout.limits.max_context, task.system)
        outcome = Outcome(task.key)
        try:
            _converse(rollout, tool_context, renderer, ask, outcome)
        except openai.APIStatusError:
            outcome.failed = True
        outcome.score = family.verify(task, env.snapshot()).score
    return outcome


def _converse(rollout: Rollout, tool_context: ToolContext, renderer: Renderer, ask: Ask, outcome: Outcome) -> None:
    """Take turns until the final reply or a cap, and count the tokens in `outcome`."""
    limits = rollout.limits
    env = tool_context.env
    system = system_prompt(tool_context, build_toolbox(rollout.harness, env.tools), 0, "")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": rollout.task.prompt})
    reply_room = math.inf if limits.max_reply_tokens is None else limits.max_reply_tokens
    while outcome.tokens < limits.max_tokens:
        toolbox = build_toolbox(rollout.harness, env.tools)
        completion = ask(messages, [{"type": "function", "function": spec} for spec in toolbox.specs], rollout.effort)
        reply = completion.choices[0].message
        usage = completion.usage
        room = min(limits.max_tokens - outcome.tokens, limits.max_context - usage.prompt_tokens)
        outcome.tokens += max(0, min(usage.completion_tokens, room))
        calls = {
            each.id: Call(each.function.name, _arguments(each.function.arguments)) for each in reply.tool_calls or ()
        }

        text = reply.content or ""
        kinds = Counter(renderer.kinds(renderer.chat.turn(Message("assistant", text, None, tuple(calls.values())))))
        reply_room -= kinds[TokenKind.ANSWER] + kinds[TokenKind.CALL]
        if usage.completion_tokens > room or reply_room < 0 or completion.choices[0].finish_reason == "length":
            return
        if not calls:
            env.submit(text)
            return
        messages.append(reply.model_dump(exclude_none=True))
        for id, call in calls.items():
            messages.append({"role": "tool", "tool_call_id": id, "content": _run(call, toolbox, tool_context)})


def _arguments(text: str) -> Json:
    """Arguments that are not a JSON object count as none, which the tool then refuses."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _run(call: Call, toolbox: Toolbox, tool_context: ToolContext) -> str:
    try:
        tool, arguments = toolbox.resolve(call)
        if tool in HANDLERS:
            text = HANDLERS[tool](tool_context, **arguments)
        else:
            text = tool_context.env.call(Call(tool.name, arguments))
    except ToolError as error:
        text = f"Error: {error}."
    return truncate(text, tool_context)


def plan_of(run_dir: Path) -> Plan:
    """Prepare a finished run again, from the config that it stored, with its export's tokenizer."""
    stored = json.loads((run_dir / "config.json").read_text())
    del stored["format"]
    stored["model"] = str(run_dir / "export")
    config: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), stored))
    return prepare(config, training=False)


def play_cell(plan: Plan, cell: Cell, ask: Ask, samples: int, clients: int) -> list[Outcome]:
    """Play each task of a cell's `export` row `samples` times, under the native harness."""
    domain = cell[0]
    config = plan.config
    tasks = plan.prompts.tasks(domain, "held_out", config.eval.tasks)[: config.eval.side_tasks]
    harness = load_harness(NATIVE, "harness")["terse"]
    rollouts = [plan.prompts.rollout(Prompt(cell, task, harness), group=0, seed=0) for task in tasks]
    families = plan.domains[domain].source.families

    def play_one(rollout: Rollout) -> Outcome:
        return play(rollout, families[rollout.task.env], plan.base.renderer, ask)

    # A grader's time limit may need the main thread.
    if clients == 1:
        return list(map(play_one, rollouts * samples))
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(play_one, rollouts * samples))


def compare(outcomes: Sequence[Outcome], row: Mapping[str, Any]) -> Json:
    """Set a cell's served figures beside its row. `noise` is the served score's standard error on these tasks."""
    by_task = defaultdict(list)
    for outcome in outcomes:
        by_task[outcome.task].append(outcome.score)
    variances = [variance(scores) for scores in by_task.values() if len(scores) > 1]
    score = fmean(outcome.score for outcome in outcomes)
    return {
        "domain": row["domain"],
        "effort": row["effort"],
        "export": row["score"],
        "served": score,
        "difference": score - row["score"],
        "noise": math.sqrt(fmean(variances) / len(outcomes)) if variances else math.nan,
        "export_tokens": row["output_tokens"],
        "served_tokens": fmean(outcome.tokens for outcome in outcomes),
        "errors": sum(outcome.failed for outcome in outcomes),
    }


def _line(values: Sequence[Any]) -> str:
    return " ".join(f"{value:13.3f}" if isinstance(value, float) else f"{value:>13}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", type=Path, help="a finished run")
    parser.add_argument("url", help="the base URL of a server of its export")
    parser.add_argument("--model", help="the model's name there; by default, the first that it lists")
    parser.add_argument("--samples", type=int, default=4, help="episodes of each task")
    parser.add_argument("--clients", type=int, default=16, help="episodes at once")
    parser.add_argument(
        "--effort-in-template",
        action="store_true",
        help="send the effort in chat_template_kwargs too, since `transformers serve` ignores reasoning_effort",
    )
    parser.add_argument("--greedy", action="store_true", help="send temperature=0, to compare servers without noise")
    arguments = parser.parse_args()

    plan = plan_of(arguments.run_dir)
    rows = json.loads((arguments.run_dir / "results.json").read_text())["rows"]
    # A retry would draw again, and so hide a malformed reply.
    client = openai.OpenAI(base_url=arguments.url, api_key="none", max_retries=0)
    model = arguments.model or client.models.list().data[0].id
    ask = asker(client, model, effort_in_template=arguments.effort_in_template, greedy=arguments.greedy)
    differences: list[float] = []
    for row in rows:
        if row["model"] == "export":
            outcomes = play_cell(plan, (row["domain"], row["effort"]), ask, arguments.samples, arguments.clients)
            figures = compare(outcomes, row)
            if not differences:
                print(_line(list(figures)))
            print(_line(list(figures.values())), flush=True)
            differences.append(abs(figures["difference"]))
    print(f"The largest difference is {max(differences):.3f}.")


if __name__ == "__main__":
    main()
