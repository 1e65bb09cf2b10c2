"""The API of verifiers before 0.4: `load_environment` returns a SingleTurnEnv, a MultiTurnEnv or a ToolEnv."""

import contextvars
import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import verifiers as vf
from openai import AsyncOpenAI

from .classic_clients import EpisodeClient
from .errors import Outage, Reported, describe, is_outage

_REMOTE_SANDBOXES = {"SandboxEnv", "SandboxMixin", "CliAgentEnv", "BrowserEnv", "OpenEnvEnv"}
_INFRASTRUCTURE = re.compile(r"InfraError|SandboxError|TunnelError")
_reward_errors: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("reward_errors")


class ClassicAdapter:
    """Plays and scores each episode by the library's own `run_rollout`."""

    def __init__(self, module: ModuleType, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._env = module.load_environment(**settings["args"])
        if not isinstance(self._env, vf.Environment):
            raise Reported(f"load_environment() must return a verifiers.Environment, not {self._env!r:.40}")
        if settings["eval_args"]:
            raise Reported("`eval_args` is for a Taskset; this environment's held-out tasks are its `eval_dataset`")
        members = list(_with_members(self._env, "envs"))
        for member in members:
            _check_environment(member, settings)
        rubrics = {id(rubric): rubric for member in members for rubric in _with_members(member.rubric, "rubrics")}
        self._has_group_metrics = False
        for rubric in rubrics.values():
            self._prepare_rubric(rubric)
        self._parses_thinking = any(isinstance(member.parser, vf.ThinkParser) for member in members)
        # Built in every process, since a builder may also set up what episodes need.
        self._datasets = {"train": self._env.build_dataset(), "held_out": self._env.build_eval_dataset()}

    async def start(self) -> None:
        """It has started what it needs in loading."""

    async def stop(self) -> None:
        """It tears itself down when the process exits."""

    def tasks(self) -> dict[str, Any]:
        listed = {}
        for split, dataset in self._datasets.items():
            rows = itertools.islice(dataset or (), self._settings["max_tasks"])
            listed[split] = [{"messages": row["prompt"], "answer": row.get("answer"), "row": row} for row in rows]
        return listed

    async def play(self, row: dict[str, Any], url: str, key: str) -> dict[str, Any]:
        errors: list[Exception] = []
        _reward_errors.set(errors)
        sampling = copy.deepcopy(self._env.sampling_args)
        async with AsyncOpenAI(base_url=url, api_key=key, timeout=None, max_retries=0) as connection:
            episode = EpisodeClient(
                connection, inlines_thinking=self._parses_thinking or "<think>" in str(row["prompt"])
            )
            if self._has_group_metrics:
                (output,) = await self._env.run_group([row], episode.client, "policy", sampling)
            else:
                output = await self._env.run_rollout(row, episode.client, "policy", sampling)

        if episode.failure:
            raise Reported(f"its request to the model failed: {describe(episode.failure)}")
        # After any other error of the library's, such as an empty reply, the rubric still decides.
        failure = output.get("error") or {}
        stopped_by = failure.get("error_chain_repr", "")
        # Only the errors' names, since their messages may quote the model.
        if _INFRASTRUCTURE.search(failure.get("error_chain_str", "")):
            raise Outage(stopped_by)
        if stopped_by and not episode.was_used:
            raise Reported(stopped_by)
        for error in filter(is_outage, errors):
            raise Outage(describe(error))
        return {"reward": output["reward"], "parts": output["metrics"], "error": errors and describe(errors[0])}

    def _prepare_rubric(self, rubric: Any) -> None:
        """Refuse rewards that compare a group's episodes, and have the errors of the others noted."""
        kind = type(rubric)
        if kind.score_group is not vf.Rubric.score_group and kind.score_rollout is vf.Rubric.score_rollout:
            raise Reported(f"{kind.__name__} scores only whole groups, and Ninefold scores each episode alone")
        for index, (function, weight) in enumerate(zip(rubric.funcs, rubric.weights, strict=True)):
            is_of_group = rubric._is_group_func(function)
            self._has_group_metrics |= is_of_group
            if weight and is_of_group:
                raise Reported(f"{function.__name__} is a group-level reward, and Ninefold scores each episode alone")
            if weight:
                rubric.funcs[index] = _noting_errors(function)


def _with_members(whole: Any, attribute: str) -> Iterator[Any]:
    """Yield an environment or a rubric, and all that it groups."""
    yield whole
    members = getattr(whole, attribute, None)
    for member in members if isinstance(members, list) else ():
        if isinstance(member, vf.Environment | vf.Rubric):
            yield from _with_members(member, attribute)


def _check_environment(env: Any, settings: dict[str, Any]) -> None:
    if env.message_type != "chat":
        raise Reported(f"its message_type is {env.message_type}, and Ninefold trains only chat")
    remote = _REMOTE_SANDBOXES & {base.__name__ for base in type(env).__mro__}
    if remote and not settings["network"]:
        raise Reported(f"a {min(remote)} rents remote sandboxes; to allow that, set {settings['key']}.network=true")


def _noting_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a reward function. The library takes an error in one for a reward of 0, and tells no caller."""

    @functools.wraps(function)
    async def noting(**arguments: Any) -> float:
        try:
            reward = function(**arguments)
            return float(await reward if inspect.isawaitable(reward) else reward)
        except Exception as error:
            _reward_errors.get().append(error)
            raise

    return noting
