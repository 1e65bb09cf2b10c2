"""The API of verifiers 0.4: a package exports a `Taskset`, and perhaps an `Env` and a `Harness`.

An agent's default there is a shell in its makers' sandboxes. Here it is a chat with the task's tools, and no shell.
"""

import contextlib
import inspect
import itertools
import posixpath
import statistics
import sys
from types import ModuleType
from typing import Any, NoReturn

from verifiers.v1 import runtimes
from verifiers.v1.clients import EvalClientConfig, ModelContext, resolve_client
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.utils import loaders

from . import chat_harness
from .errors import Outage, Reported, is_outage_status, refuse

_CHAT_HARNESS = "ninefold_chat"
_ENDLESS_TASKS = 10_000
"""How many tasks are taken of a taskset that has no end."""
_OUTAGES = ("SandboxError", "TunnelError", "InterceptionError")
_episode_clients: dict[str, Any] = {}
"""The client of each running episode, by its URL."""


class _NoRuntimeConfig(runtimes.SubprocessConfig):
    """Stands for the runtime of an agent for which none was chosen."""


class _NoRuntime(runtimes.SubprocessRuntime):
    """Runs no command, and keeps to its own folder. A task takes it for a sandbox, and may pass on a model's text."""

    advice = ""

    async def run(self, *arguments: Any, **options: Any) -> NoReturn:
        raise PermissionError(refuse(self.advice))

    open_process = run
    run_background = run

    async def write(self, path: str, data: bytes) -> None:
        await super().write(self._inside(path), data)

    async def _read(self, path: str, *arguments: Any, **options: Any) -> bytes:
        return bytes(await super()._read(self._inside(path), *arguments, **options))

    async def alive(self) -> bool:
        return True

    def _inside(self, path: str) -> str:
        """Return a path's place in the runtime's folder, which stands for a sandbox's root."""
        rooted = posixpath.normpath(posixpath.join("/", path.removeprefix(f"{self.workdir}/")))
        return rooted.lstrip("/")


class TasksetAdapter:
    """Plays and scores each episode by the library's own `Env.run_episode`."""

    def __init__(self, module: ModuleType, settings: dict[str, Any]) -> None:
        self._settings = settings
        _extend_library()
        # The library imports a plugin by a name with no dots.
        self._id = module.__name__.replace(".", "_").lower()
        sys.modules.setdefault(self._id, module)
        self._config = self._resolve(settings["args"])
        self._policy = self._policy_agent()
        _NoRuntime.advice = (
            f"it runs commands, and has no sandbox; set {settings['key']}.args.{self._policy}.runtime.type to docker, "
            "or to subprocess if it runs nothing that the model wrote"
        )
        agents = {name: self._with_defaults(name, agent) for name, agent in agent_config_fields(self._config).items()}
        self._config = self._config.model_copy(update=agents)
        self._env = loaders.load_environment(self._config)
        self._tasksets = {"train": self._env.taskset}
        if settings["eval_args"]:
            held_out = self._resolve(_merged(settings["args"], settings["eval_args"]))
            self._tasksets["held_out"] = loaders.load_taskset(held_out.taskset)
        self._task_types = {each.__name__: each for each in _with_subclasses(self._env.taskset.task_type())}
        self._serving = contextlib.AsyncExitStack()

    async def start(self) -> None:
        await self._serving.enter_async_context(self._env.serving())

    async def stop(self) -> None:
        await self._serving.aclose()

    def tasks(self) -> dict[str, Any]:
        listed: dict[str, Any] = {"held_out": []}
        for split, taskset in self._tasksets.items():
            count = self._settings["max_tasks"] or (None if taskset.bounded else _ENDLESS_TASKS)
            listed[split] = [self._listed(task, split) for task in itertools.islice(taskset, count)]
        return listed

    async def play(self, row: dict[str, Any], url: str, key: str) -> dict[str, Any]:
        task = self._task(row)
        config = EvalClientConfig(base_url=url, api_key_var="NINEFOLD_NO_API_KEY")
        client = resolve_client(config)
        client.api_key = key
        _episode_clients[url] = client
        try:
            episode = await self._env.run_episode(task, ModelContext("policy", config))
        finally:
            del _episode_clients[url]
            await client.close()

        if not self._env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            message = f"{errors[-1].type}: {' '.join(errors[-1].message.split())}" if errors else "it did not complete"
            is_outage = any(error.type in _OUTAGES or is_outage_status(error.status_code) for error in errors)
            raise Outage(message) if is_outage else Reported(message)
        traces = [trace for trace in episode.traces if trace.agent.name == self._policy]
        parts = {name: reward.score for name, reward in traces[-1].rewards.items() if reward is not None}
        return {"reward": statistics.fmean(trace.reward for trace in traces), "parts": parts, "error": None}

    def _resolve(self, arguments: dict[str, Any]) -> Any:
        return loaders.resolve_env_config(_merged(arguments, {"taskset": {"id": self._id}}))

    def _policy_agent(self) -> str:
        """Return the name of the one agent that the policy plays. Every token that it samples is trained on."""
        names = [name for name, agent in agent_config_fields(self._config).items() if agent.client is None]
        if len(names) != 1:
            raise Reported(
                f"the policy must play exactly one of its agents, and would play {', '.join(names) or 'none'}; "
                f"give each other agent a `model` and a `client` in {self._settings['key']}.args"
            )
        return str(names[0])

    def _with_defaults(self, name: str, agent: Any) -> Any:
        """Return an agent's config with our defaults in place of the library's, or refuse one that is unsafe."""
        key = self._settings["key"]
        runtime = agent.runtime if "runtime" in agent.model_fields_set else _NoRuntimeConfig()
        if runtime.type != "subprocess":
            if not self._settings["network"]:
                raise Reported(f"the {runtime.type} runtime uses the network; to allow that, set {key}.network=true")
            return agent
        harness = self._config.agent_harnesses()[name]
        if harness.id == "null" or (agent.harness is None and harness.id == "bash"):
            harness = HarnessConfig(id=_CHAT_HARNESS, tool_timeout=harness.tool_timeout)
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            raise Reported(
                f"the harness {harness.id} runs the model's code, so it needs a sandbox; "
                f"set {key}.args.{name}.runtime.type to docker"
            )
        return agent.model_copy(update={"harness": harness, "runtime": runtime})

    def _listed(self, task: Any, split: str) -> dict[str, Any]:
        """Return a task as data, once sure that it can be played from that."""
        runtime = getattr(self._config, self._policy).runtime
        if runtime.type == "subprocess" and (task.data.image or task.NEEDS_CONTAINER):
            key = f"{self._settings['key']}.args.{self._policy}.runtime.type"
            raise Reported(f"its tasks need a container; set {key} to docker")
        if isinstance(runtime, _NoRuntimeConfig) and any(map(_needs_runtime, task.hooks("reward"))):
            raise Reported(_NoRuntime.advice)
        data = task.data.model_dump(mode="json")
        row = {"type": type(task).__name__, "split": split, "data": data}
        if row["type"] not in self._task_types or self._task(row).data != task.data:
            raise Reported(f"a {row['type']} cannot be made again from its data as JSON")
        prompt = data["prompt"] or ""
        messages = [{"role": "system", "content": data["system_prompt"] or ""}]
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {"messages": messages, "answer": data.get("answer"), "row": row}

    def _task(self, row: dict[str, Any]) -> Any:
        kind = self._task_types[row["type"]]
        return kind(kind.data_type().model_validate(row["data"]), self._tasksets[row["split"]].config.task)


def _extend_library() -> None:
    """Add our harness and our runtime, and let each episode own its client. The library would keep them all open."""
    sys.modules[_CHAT_HARNESS] = chat_harness
    runtime_class = runtimes._runtime_cls
    runtimes._runtime_cls = lambda config: _NoRuntime if isinstance(config, _NoRuntimeConfig) else runtime_class(config)
    shared_client = InterceptionServer._client
    InterceptionServer._client = lambda self, config: (
        _episode_clients.get(config.base_url) or shared_client(self, config)
    )


def _needs_runtime(hook: Any) -> bool:
    parameter = inspect.signature(hook).parameters.get("runtime")
    return parameter is not None and parameter.default is parameter.empty


def _with_subclasses(kind: Any) -> list[Any]:
    return [kind, *(each for subclass in kind.__subclasses__() for each in _with_subclasses(subclass))]


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = base | changes
    for key in base.keys() & changes.keys():
        if isinstance(base[key], dict) and isinstance(changes[key], dict):
            merged[key] = _merged(base[key], changes[key])
    return merged
