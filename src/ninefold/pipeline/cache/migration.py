"""Opening a run folder of the first release, whose stages have no `fingerprint.json`.

That release named a stage's folder by a hash of a positional list of its settings, and wrote the list in `stage.json`.
This module makes the list that it would have made for today's stage. If the two agree, and no fix since then touches
the stage, the cache takes the folder as it is, with any checkpoint, and adds a fingerprint to it.
"""

import dataclasses
import hashlib
import inspect
import itertools
import json
import pkgutil
import re
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ninefold.core import formats, seeds
from ninefold.core.disk import read_json, write_atomically
from ninefold.core.redaction import HIDDEN, redacted
from ninefold.core.settings import not_none
from ninefold.envs.agents.writing import Writing
from ninefold.envs.general.corpus import document_paths
from ninefold.envs.general.reasoning import ReasoningConfig
from ninefold.envs.general.research import ResearchConfig
from ninefold.envs.task_files import is_harbor
from ninefold.envs.types import Task
from ninefold.pipeline.cache.fingerprint import Fingerprint, default_of, describe_change
from ninefold.pipeline.cache.folders import FINGERPRINT, MANIFEST, METRICS, STAGES, Artifact, StageFolders
from ninefold.pipeline.datasets import Part
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.run_folder import safeguards
from ninefold.pipeline.tables import Table, TaskTable
from ninefold.rl.algorithms.policy_gradient import joint_steps
from ninefold.rl.algorithms.tau_schedule import expert_taus, joint_taus
from ninefold.rl.inference.clients.types import ClientConfig
from ninefold.rl.models.storage.base import StartingModel

_PRECISION = Path(STAGES, "first_release.json")
_MAY_BE_SECRET = re.compile(r"(envs|harness\.modules)\..*|.*\.(urls?|address)")
_FIELDS = frozenset(
    """
    access alpha attention_latent away balance batch batch_per_expert batch_tokens body budgets changed clear_at
    compact_at compaction context contexts corrected count datasets decay decay_share declarations dense_width depth
    description dialect dialects edit edits episodes expert_latent expert_width experts experts_per_token file_batch
    files floor format formats forms grpo_clip head_width heads held_out held_out_dialects instructions keep kind layers
    layers_per_block library limit log_ratio_penalty loss lr max_context max_grad_norm max_skipped max_staleness
    max_tokens max_vocabulary memory model modules momentum name names numbered opponents optim options parallel partial
    per_expert per_head percentile prompt prompts qk_clip r_max rank ratio_high ratio_low rotate sampler samples
    second_fault share shared_experts sigma skills steps subagents tail tasks temperature text time_unit todo tools
    train truncation via warmup_steps weight_decay weights width
    """.split()
)
"""The fields that the release's settings had."""
_TEACHING = ("episodes", "temperature", "max_tokens")
_JUDGING = ("max_tokens", "sigma", "opponents")
_READERS = "or it is read otherwise now (see Files in CHANGELOG.md)"


def upgrade(run_dir: Path, config: dict[str, Any]) -> None:
    """Rewrite the release's record of its last config, which held secrets and is all that tells its precision."""
    last = read_json(run_dir / safeguards.LAST_RUN)
    if not last or last["format"] > 1:
        return
    keys = last["keys"]
    write_atomically(
        run_dir / _PRECISION, json.dumps(formats.FIRST_PRECISION.stamped({"precision": keys["precision"]}))
    )
    given = safeguards.flat_config(config)
    shown = safeguards.flat_config(redacted(config))
    for key, value in keys.items():
        if _MAY_BE_SECRET.fullmatch(key) and isinstance(value, str | list):
            is_same = key in given and (value == given[key] or shown.get(key) != given[key])
            keys[key] = shown.get(key) if is_same else HIDDEN
    write_atomically(run_dir / safeguards.LAST_RUN, json.dumps(formats.LAST_RUN.stamped({"keys": keys})))


@dataclasses.dataclass(frozen=True)
class _Key:
    """A part of the release's list, with the name that the log gives it."""

    name: str
    value: Any
    hint: str = ""


class FirstRelease:
    """Compares the first release's stage folders with the stages of a plan."""

    def __init__(self, plan: Plan, folders: StageFolders) -> None:
        self._plan = plan
        self._config = plan.config
        self._folders = folders
        self._tables: dict[Table[Any], _Key] = {}

    def differences(self, folder: Path, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> list[str]:
        """List why a folder with no stored fingerprint cannot serve as this stage. If it can, the list is empty."""
        manifest = read_json(folder / MANIFEST)
        if (folder / MANIFEST).exists() and "shared" not in (manifest or {}):
            return [f"{folder / FINGERPRINT} is missing or damaged"]
        found = list(self._fixes(folder, name, fingerprint))
        if name.startswith("eval-") and not name.startswith("eval-budgets-"):
            # Nothing that an evaluation kept tells how many episodes it left out, so a fix always forces it.
            return found
        recipe = {
            "shared": self._shared(name),
            "settings": self._settings(name),
            "inputs": _Key("its inputs", [_Key(f"its input {each.name}", self._digest(each)) for each in inputs]),
        }
        if manifest:
            return found + list(dict.fromkeys(_compare(recipe, {key: manifest[key] for key in recipe}, "")))
        text = json.dumps(_plain(recipe))
        if found or folder.name == f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}":
            return found
        redone = [f"its input {each.name} has changed" for each in inputs if not self._released_as(each)]
        return redone or ["it was begun with other settings"]

    def _fixes(self, folder: Path, name: str, fingerprint: Fingerprint) -> Iterator[str]:
        """What today's stage depends on, and the release did otherwise or did not record."""
        for key, entry in fingerprint.items():
            if entry.fixes:
                had = 2 if self._untouched(key, folder, name, fingerprint) else 1
                if had < entry.value:
                    yield describe_change(key, had, entry)
            elif _is_new(key) and not entry.is_default:
                yield f"{key} is new"
        if "validation tasks" in fingerprint:
            yield "snapshots.best sets some training tasks aside"
        if "answer_format" in fingerprint:
            yield 'questions now state the answer format (answer_format="" is as it was)'
        if "data.bare_answers" in fingerprint:
            yield "the cold start now passes over bare answers (data.bare_answers=true is as it was)"
        if "rl.budgets" in fingerprint and self._config.rl.budgets is False:
            yield "rl.budgets=false now gives a cut-off reply 0 (rl.budgets=caps is as it was)"
        if any(key.endswith("problems") for key in fingerprint):
            yield "RL now draws on every row of a file, and on new generated tasks unless budget.tasks is set"
        if "the export's type" in fingerprint and fingerprint["the export's type"].value != "bfloat16":
            yield "a model that ran in fp32 is now exported in fp32"
        if "quant_activations" in fingerprint and not fingerprint["quant_activations"].is_default:
            yield "activations are now left unrounded (quant_activations=mxfp8 is as it was)"
        if "precision" in fingerprint and self._precision(folder) != self._plan.spec.precision:
            yield describe_change("precision", self._precision(folder), fingerprint["precision"])

    def _untouched(self, version: str, folder: Path, name: str, fingerprint: Fingerprint) -> bool:
        """Whether the first fix since the release cannot have changed this stage's result."""
        kind, *cell = name.split("-")
        match version.removeprefix("version of the "):
            case "prompt":
                return all(self._config.efforts.values())
            case "sft stage":
                return not self._plan.base.renderer.thinks
            case "teacher stage":
                return not (self._plan.base.renderer.thinks or self._config.teacher.url)
            case "expert stage" | "joint stage" | "mopd stage":
                return not any(step.get("crashed") or step.get("judge/unreadable") for step in _lines(folder / METRICS))
            case "trajectories stage":
                asked = not_none(self._config.trajectories.per_expert) * self._config.domains[cell[0]].distill_weight
                return self._config.trajectories.keep == "passed" or len(_lines(folder / f"{kind}.jsonl")) == asked
            case "Env environment":
                sources = (self._plan.domains[domain].source for domain in fingerprint["domains"].value)
                drawn = (task for each in sources for task in itertools.islice(each.draw(seeds.stream(), "train"), 16))
                return not any(task.system for task in drawn)
        return False

    def _precision(self, folder: Path) -> str:
        """The release did not record what `auto` came to, so it is taken to be what it is here."""
        run_dir = folder.parents[1]
        stored = read_json(run_dir / _PRECISION) or (read_json(run_dir / safeguards.LAST_RUN) or {}).get("keys", {})
        return self._plan.placement.precision(stored.get("precision", self._config.precision))

    def _released_as(self, stage: Artifact) -> Artifact | None:
        """The release's stage that had this result. A stage that was redone may well come out the same."""
        for run in self._folders.runs:
            for folder in self._folders.folders_of(stage.name, run):
                old = self._folders.read(folder) if "shared" in (read_json(folder / MANIFEST) or {}) else None
                if old and old.digest == stage.digest:
                    return old
        return None

    def _digest(self, stage: Artifact) -> str:
        return (self._released_as(stage) or stage).whole_digest

    def _shared(self, name: str) -> _Key:
        plan = self._plan
        config = self._config
        shared = [
            _Key("seed", config.seed),
            _Key("quant", plan.spec.quantize),
            _Key("max_context", plan.sft_context if name == "sft" else config.max_context),
            _Key("efforts", config.efforts),
            _Key("harness", config.harness),
            _Key("the harness", plan.rotation.named),
            _Key("lora", plan.lora and config.lora),
        ]
        for module, entry in config.harness.modules.items():
            shared.append(_target(f"harness.modules.{module}", {k: v for k, v in entry.items() if k != "share"}))
        return _Key("harness.modules", shared)

    def _settings(self, name: str) -> Any:
        plan = self._plan
        config = self._config
        weights = _Key("distill_weight", {domain: own.distill_weight for domain, own in config.domains.items()})
        replay = _Key("rollout.routing_replay", config.rollout.routing_replay)
        match name.split("-"):
            case ["teacher", domain]:
                own = [_Key(f"teacher.{key}", getattr(config.teacher, key)) for key in _TEACHING]
                return [self._chat("teacher", config.teacher), *own, self._tasks([domain]), self._tokens()]
            case ["pretrain"]:
                text = _Key(
                    "data.text", self._folders.digests.total([Path(config.data.text)] if config.data.text else [])
                )
                return [_Key("scratch", config.scratch), self._tokens(), _Key("pretrain", config.pretrain), text]
            case ["base"]:
                return self._model("model", plan.base)
            case ["sft"]:
                table = plan.data.conversations
                file = self._table(table) if table else _Key("data.sft", None)
                shown = _Key("domains", [self._shown(domain) for domain in plan.domains])
                batch = [_Key("teacher.batch", config.teacher.batch)] if plan.teacher else []
                return _Key("teacher", [self._model("model", plan.base), _Key("sft", config.sft), file, shown, *batch])
            case ["budgets", domain]:
                return [self._budget(domain), _Key("budget.tasks", config.budget.tasks), self._tasks([domain])]
            case ["eval", "budgets", domain]:
                return [self._budget(domain), _Key("eval.tasks", config.eval.tasks), self._tasks([domain])]
            case ["expert", domain, effort] if (domain, effort) in plan.given:
                return self._model(f"domains.{domain}.experts.{effort}.model", plan.given[domain, effort])
            case ["expert", domain, effort]:
                own_taus = expert_taus(config.domains[domain], list(config.efforts), effort)
                taus = _Key(f"domains.{domain}.experts.{effort}", [own_taus])
                return [self._rl(), replay, taus, self._tasks([domain])]
            case ["joint"]:
                by_cell = joint_taus(config.domains, list(config.efforts), joint_steps(config.joint, config.domains))
                taus = _Key("joint.steps or a tau", list(by_cell.values()))
                return [self._rl(), replay, taus, self._tasks(plan.domains)]
            case ["trajectories", domain, _]:
                weight = _Key(f"domains.{domain}.distill_weight", config.domains[domain].distill_weight)
                return [_Key("trajectories", config.trajectories), self._tasks([domain]), weight]
            case ["warmup"]:
                return [_Key("warmup", config.warmup), weights]
            case ["mopd"]:
                return [_Key("mopd", config.mopd), replay, self._tasks(plan.domains), weights]
            case ["export"]:
                return [_Key("export", config.export), _Key("quant", config.quant)]
        return []

    def _rl(self) -> _Key:
        fields = _fields(self._config.rl) | {"budgets": self._config.rl.budgets is True}
        del fields["steps"]
        return _Key("rl", fields)

    def _budget(self, domain: str) -> _Key:
        own = self._config.domains[domain].budget_percentile
        return _Key("budget", _fields(self._config.budget) | ({} if own is None else {"percentile": own}))

    def _model(self, key: str, base: StartingModel) -> _Key:
        if base.folder:
            return _Key(key, self._folders.digests.total(base.folder.iterdir()))
        return _Key(key, [self._tokens(), _Key("scratch", self._config.scratch)])

    def _tokens(self) -> _Key:
        text = self._plan.base.renderer.tokenizer.backend_tokenizer.to_str()
        return _Key("the tokenizer", seeds.derive(text, self._config.model))

    def _chat(self, key: str, config: ClientConfig) -> list[_Key]:
        folder = Path(str(config.model))
        model = self._folders.digests.total(folder.iterdir()) if folder.is_dir() and not config.url else config.model
        return [_Key(f"{key}.model", model), _Key(f"{key}.max_context", config.max_context)]

    def _tasks(self, domains: Iterable[str]) -> _Key:
        return _Key("domains", list(map(self._sampled, domains)))

    def _sampled(self, name: str) -> _Key:
        domain = self._plan.domains[name]
        envs = domain.source.families
        parts: list[Any] = [self._part(name, part, "levels") for part in self._plan.data.parts[name]]
        if Writing.name in envs:
            judge = self._config.judge
            parts.append([self._chat("judge", judge), *(_Key(f"judge.{key}", getattr(judge, key)) for key in _JUDGING)])
        counts = _Key(f"domains.{name}.counts", "+".join(sorted(set(map(domain.counts, envs)))))
        keys = (f"domains.{name}.max_tokens", f"domains.{name}.max_reply_tokens")
        caps = [list(map(_Key, keys, domain.config.caps(env))) for env in envs]
        return _Key(f"domains.{name}", [name, self._identity(name, parts), counts, caps])

    def _shown(self, name: str) -> _Key:
        parts = [self._part(name, part, "sft_levels") for part in self._plan.data.parts[name]]
        batch = _Key(f"domains.{name}.sft_batch", self._config.domains[name].sft_batch)
        return _Key(f"domains.{name}", [name, self._identity(name, parts), batch])

    def _identity(self, name: str, parts: list[Any]) -> list[Any]:
        source = self._plan.domains[name].source
        code = [self._users_code(env) for env in source.families if env in self._config.envs]
        return [parts, _Key(f"domains.{name}.mix", source.weights), *code]

    def _part(self, domain: str, part: Part, levels: str) -> list[Any]:
        if part.tables:
            return list(map(self._table, part.tables))
        config = part.family.config
        # In the release, `reasoning` and `research` had no settings.
        settings = _Key(part.family.name, None if config in (ReasoningConfig(), ResearchConfig()) else config)
        own = _Key(f"domains.{domain}.{levels}", getattr(part.config, levels))
        return [_Key(f"domains.{domain}.env", part.family.name), settings, own]

    def _table(self, table: Table[Any]) -> _Key:
        if table not in self._tables:
            digest = hashlib.sha256()
            for row in map(_as_read, table) if isinstance(table, TaskTable) else table:
                digest.update(repr(row).encode())
            files = self._folders.digests.total(_beside(table)) if isinstance(table, TaskTable) else ""
            self._tables[table] = _Key(f"{table.key} ({redacted(table.source)})", digest.hexdigest() + files, _READERS)
        return self._tables[table]

    def _users_code(self, env: str) -> _Key:
        entry = self._config.envs[env]
        graders = [kind for kind in ("verifier", "reward") if kind in entry]
        own = {name: value for name, value in entry.items() if name not in graders}
        identity: Any = _target(f"envs.{env}", own) if own else None
        for kind in graders:
            identity = [identity, kind, _target(f"envs.{env}.{kind}", entry[kind])]
        return _Key(f"envs.{env}", identity)


def _is_new(key: str) -> bool:
    """Whether the release lacked this setting, and its own list has no section that would show a change."""
    if key.startswith(("judge.", "teacher.")):
        return key.split(".")[1] not in _FIELDS
    return key.endswith(".sft_delay")


def _as_read(task: Task) -> Task:
    """Return a task without what was learnt by trying it out on this machine."""
    if task.env != "harbor":
        return task
    return dataclasses.replace(task, data={key: value for key, value in task.data.items() if key != "reference"})


def _beside(table: TaskTable) -> list[Path]:
    """The files that the release hashed with a table's rows."""
    corpora = {task.data["corpus"] for task in table if task.env == "research" and "corpus" in task.data}
    files = [file for folder in corpora for file in document_paths(Path(folder))]
    return [*files, *Path(table.source).rglob("*")] if is_harbor(table.source) else files


def _target(key: str, spec: dict[str, Any]) -> _Key:
    target = pkgutil.resolve_name(spec["_target_"])
    code = b"".join(map(_code, target.__mro__ if inspect.isclass(target) else [target]))
    return _Key(key, [spec, _Key(f"the code of {spec['_target_']}", hashlib.sha256(code).hexdigest())])


def _code(part: Any) -> bytes:
    module = inspect.getmodule(part)
    if module and module.__name__.partition(".")[0] in ("ninefold", "builtins"):
        return b""
    file = Path(getattr(module, "__file__", None) or "")
    if module and module.__name__ != "__main__" and file.is_file():
        return file.read_bytes()
    members = vars(part).values() if inspect.isclass(part) else [part]
    return repr([_steps(member.__code__) for member in members if inspect.isfunction(member)]).encode()


def _steps(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_steps, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _fields(config: Any) -> dict[str, Any]:
    """Those that the release had, and any later one that is set, which it therefore did not have."""
    values = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {field.name: value for field, value in values.items() if field.name in _FIELDS or value != default_of(field)}


def _plain(value: Any) -> Any:
    if isinstance(value, _Key):
        return _plain(value.value)
    if dataclasses.is_dataclass(value):
        value = _fields(value)
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _compare(now: Any, stored: Any, key: str, hint: str = "") -> Iterator[str]:
    """Name each difference. The release stored secrets, so no text of its is shown."""
    if isinstance(now, _Key):
        yield from _compare(now.value, stored, now.name, now.hint)
        return
    if dataclasses.is_dataclass(now):
        now = _fields(now)
    if isinstance(now, dict) and isinstance(stored, dict):
        for name in now | stored:
            yield from _compare(now.get(name), stored.get(name), f"{key}.{name}" if key else name)
        if key == "efforts" and list(now) != list(stored):
            yield "efforts has changed"
    elif isinstance(now, list | tuple) and isinstance(stored, list) and len(now) == len(stored):
        for one, other in zip(now, stored, strict=True):
            yield from _compare(one, other, key)
    elif _plain(now) != stored:
        now = _plain(now)
        is_secret = isinstance(stored, str) and redacted({key: now}) != {key: now}
        if all(value is None or (isinstance(value, int | float) and abs(value) < 1e9) for value in (stored, now)):
            yield f"{key}: {json.dumps(stored)} -> {json.dumps(now)}"
        elif not is_secret:
            yield f"{key} has changed, {hint}" if hint else f"{key} has changed"


def _lines(path: Path) -> list[dict[str, Any]]:
    """A kill may have cut the last line short."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
