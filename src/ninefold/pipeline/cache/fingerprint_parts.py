"""The parts that stages' fingerprints are made of: the model, the harnesses, and each domain's tasks."""

import functools
import hashlib
import json
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ninefold.core.disk import FileDigests
from ninefold.core.settings import not_none
from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.loading import PLAIN
from ninefold.harnesses.sampler import SAMPLED
from ninefold.pipeline.cache import versions
from ninefold.pipeline.cache.fingerprint import (
    Entry,
    Fingerprint,
    content_entry,
    section_entries,
    value_entries,
    version_entry,
)
from ninefold.pipeline.cache.folders import MODEL_FILE
from ninefold.pipeline.datasets import Part
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.tables import Table
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.inference.clients.types import ClientConfig
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.store import OutsideModel
from ninefold.rl.rollout.buffer import PartialConfig

_TRANSPORT = ("model", "url", "key_variable", "timeout", "retries", "concurrency", "structured")
"""How a judge or a teacher is reached. An endpoint may move without redoing any work."""
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_CALL_TIMEOUT = "rollout.call_timeout"


class Fingerprints:
    """Builds the fingerprint entries that stages share. A file counts by what it holds, and never by where it is."""

    def __init__(self, plan: Plan, digests: FileDigests) -> None:
        self._plan = plan
        self._config = plan.config
        self._digests = digests
        # Each stage asks again, and a table may have a million rows.
        self._table_digest = functools.cache(lambda table: table.digest())

    def stage(self, kind: str) -> Fingerprint:
        """The version of this kind of stage."""
        return version_entry(f"the {kind} stage", versions.STAGES.get(kind, []))

    def policy(self) -> Fingerprint:
        """How the model is run and trained."""
        spec = self._plan.spec
        entries = value_entries({"seed": self._config.seed, "precision": spec.precision})
        entries |= value_entries({"quant (in training)": "mxfp4" if spec.quantize else "none"})
        if self._plan.base.renderer.pictures:
            entries |= value_entries({"vision.frozen": spec.frozen_encoder})
        return entries | self.activations(spec) | self.adapters()

    def activations(self, spec: PolicySpec) -> Fingerprint:
        """Whether a quantised model's activations are rounded, which by default follows the engine."""
        if not spec.quantize:
            return {}
        return {"quant_activations": Entry("none" if spec.weights_only else "mxfp8", is_default=not spec.weights_only)}

    def lag(self, partial: PartialConfig) -> Fingerprint:
        """How far a stage's sampling runs behind its learner."""
        lag = partial.allowed_lag(self._config.lag)
        return {"placement.lag": Entry(lag, is_default=lag == 0)}

    def adapters(self) -> Fingerprint:
        """The LoRA settings, with the base model, without which an adapter means nothing."""
        if not self._plan.lora:
            return {}
        return section_entries("lora", self._config.lora) | self.model(self._plan.base)

    @functools.cached_property
    def prompts(self) -> Fingerprint:
        """What an episode is shown, apart from its task."""
        config = self._config
        rotation = self._plan.rotation
        entries = version_entry("the prompt", versions.PROMPTS) | value_entries({"efforts": list(config.efforts)})
        entries |= value_entries({f"efforts.{effort}": message for effort, message in config.efforts.items()})
        entries |= section_entries("harness", config.harness, without=("train", "held_out", "modules"))
        # A harness file counts by the name that it was loaded under, and not by its path.
        names = iter(rotation.named)
        for side in ("train", "held_out"):
            listed = [each if each == SAMPLED else next(names) for each in getattr(config.harness, side)]
            entries |= value_entries({f"harness.{side}": listed})
        for name, forms in rotation.named.items():
            for form, harness in zip(config.harness.forms, forms, strict=True):
                entries |= section_entries(f"the harness {name} ({form})", harness)
        for harness in rotation.programs:
            paths = not_none(harness.program).own_paths
            entries |= content_entry(f"the program of {harness.name}", self._digests.total(map(Path, paths)))
        for name, target in rotation.modules.items():
            entries |= value_entries({f"harness.modules.{name}.share": config.harness.modules[name].get("share", 1.0)})
            entries |= value_entries(target.fingerprint) | version_entry("the modules' tools", versions.MODULES)
        if self._plan.base.folder:
            entries |= version_entry("the chat framing", versions.FRAMING)
            arguments = config.chat_template_kwargs
            entries |= value_entries({f"chat_template_kwargs.{name}": value for name, value in arguments.items()})
        if self._plan.base.renderer.pictures:
            entries |= value_entries({"vision.processor": config.vision.processor})
        if config.harness.train in ([PLAIN], [NATIVE]):
            # There the model may go without markers.
            entries |= value_entries({"the vocabulary's size": self._plan.base.renderer.vocabulary_size})
        return entries

    def model(self, base: StartingModel, key: str = "model") -> Fingerprint:
        """A starting model: its files, or the settings that build it from scratch."""
        if base.folder:
            tokens = value_entries({"the vocabulary's size": base.renderer.vocabulary_size})
            start = version_entry("the start of QAT", versions.QAT_START) if base.off_ties else {}
            return self._folder(key, base.folder) | tokens | start | self._processor(key, base)
        entries = value_entries(
            {key: self._config.model, "seed": self._config.seed, "max_context": self._config.max_context}
        )
        if base.renderer.pictures:
            entries |= section_entries("vision", self._config.vision, without=("enabled", "frozen", "processor"))
        if self._config.model == K3MiniConfig.model_type:
            entries |= version_entry(self._config.model, versions.K3_MINI)
        return entries | section_entries("scratch", self._config.scratch) | self.tokenizer

    @functools.cached_property
    def tokenizer(self) -> Fingerprint:
        """The tokenizer and its chat template."""
        tokenizer = self._plan.base.renderer.tokenizer
        text = json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template])
        source = self._plan.base.folder or "trained on the run's tasks"
        return content_entry("the tokenizer", hashlib.sha256(text.encode()).hexdigest(), source)

    def chat(self, key: str, config: ClientConfig, without: Iterable[str] = ()) -> Fingerprint:
        """A judge or a teacher: its model and its settings, less how it is reached."""
        entries = section_entries(key, config, without=(*_TRANSPORT, *without))
        if not config.url and Path(str(config.model)).is_dir():
            return entries | self._folder(f"{key}.model", Path(str(config.model)))
        return entries | value_entries({f"{key}.model": config.model})

    def outside_teacher(self) -> Fingerprint:
        """`mopd.teacher`, if there is one: its files, or its name at a server."""
        teacher = self._plan.outside_teacher
        if isinstance(teacher, OutsideModel):
            return self._folder("mopd.teacher", teacher.folder)
        return value_entries({"mopd.teacher": teacher.name}) if teacher else {}

    def user_code(self, section: str) -> Fingerprint:
        """The code of a user's loss and advantage, in `rl` or `mopd`."""
        entries: Fingerprint = {}
        for target in self._plan.algorithms.targets:
            if target.key.startswith(f"{section}."):
                entries |= value_entries(target.fingerprint)
        return entries

    def training(self, key: str, without: Iterable[str] = ()) -> Fingerprint:
        """The section of a stage that trains. Its snapshots count only if it hands on the best of them."""
        section = getattr(self._config, key)
        return section_entries(key, section, without=(*without, *(() if section.snapshots.best else ["snapshots"])))

    def validation(self, snapshots: SnapshotConfig) -> Fingerprint:
        """What the choice of a stage's best snapshot depends on, if it makes one."""
        return self.episodes(self._plan.domains) if snapshots.best else {}

    def table(self, key: str, table: Table[Any]) -> Fingerprint:
        """A file's rows, as they were read."""
        return content_entry(key, self._table_digest(table), table.source)

    def file(self, key: str, path: str) -> Fingerprint:
        """A file's bytes."""
        return content_entry(key, self._digests.of(Path(path)), path)

    def episodes(
        self,
        domains: Iterable[str],
        *,
        of_policy: bool = True,
        graded: bool = True,
        judged: bool = True,
        held_out: bool = False,
    ) -> Fingerprint:
        """What episodes in these domains depend on.

        A stage may make no use of the policy, of scores, or of the judge's. `held_out` adds the files to evaluate on.
        """
        names = list(dict.fromkeys(domains))
        entries = self.policy() if of_policy else value_entries({"seed": self._config.seed})
        entries |= self.prompts | value_entries({"max_context": self._config.max_context, "domains": names})
        for name in names:
            families = self._plan.domains[name].source.families.values()
            entries |= self._tasks(name, "levels", held_out)
            for family in families:
                entries |= self._episode_settings(name, family, graded)
            if graded and judged and self._plan.judge and any(family.uses_judge for family in families):
                entries |= self.chat("judge", self._config.judge)
        return entries

    def demonstrations(self) -> Fingerprint:
        """What the cold start is shown of each domain."""
        shown = [name for name, domain in self._plan.domains.items() if domain.config.sft_batch]
        entries = value_entries({"domains": list(self._plan.domains)})
        for name in shown:
            entries |= value_entries({f"domains.{name}.sft_batch": self._config.domains[name].sft_batch})
            delay = self._config.domains[name].sft_delay
            entries[f"domains.{name}.sft_delay"] = Entry(delay, is_default=not delay)
            entries |= self._tasks(name, "sft_levels", held_out=False)
        if any(self._withholds(part) for name in shown for part in self._plan.data.parts[name]):
            entries |= value_entries({"data.bare_answers": False})
        return entries

    def _episode_settings(self, domain_name: str, family: TaskFamily, graded: bool) -> Fingerprint:
        """The limits, the grader and the sandbox of one family's episodes in a domain."""
        domain = self._plan.domains[domain_name]
        env = family.name
        where = f"domains.{domain_name}.mix.{env}" if len(domain.source.families) > 1 else f"domains.{domain_name}"
        max_tokens, max_reply_tokens = domain.config.caps(env)
        entries = value_entries({f"{where}.max_tokens": max_tokens, f"{where}.max_reply_tokens": max_reply_tokens})
        entries |= value_entries({f"{where}.counts": domain.counts(env)})
        if graded and not family.has_user_grader:
            entries |= version_entry(f"the {env} grader", versions.GRADERS.get(env, []))
        if family.is_user_code or self._plan.rotation.modules:
            entries[_CALL_TIMEOUT] = section_entries("rollout", self._config.rollout)[_CALL_TIMEOUT]
        if family.uses_sandbox:
            entries |= section_entries("sandbox", self._config.sandbox, without=("url", "lifetime"))
        return entries

    def _withholds(self, part: Part) -> bool:
        """Whether any of a part's solutions is kept from the cold start for being a bare answer."""
        data = self._plan.data
        if part.tables:
            return any(data.withholds(data.families[task.env], task) for task in part.tables[0])
        return data.withholds(part.family)

    def _tasks(self, domain: str, levels: str, held_out: bool) -> Fingerprint:
        """Where a domain's tasks come from. `levels` is the key that applies: `levels` or `sft_levels`."""
        parts = self._plan.data.parts[domain]
        entries = (
            value_entries({"validation tasks": "set aside"}) if self._config.has_validation and not held_out else {}
        )
        if len(parts) > 1:
            entries |= value_entries({f"domains.{domain}.mix": [part.family.name for part in parts]})
        for part in parts:
            where = f"domains.{domain}.mix.{part.family.name}" if len(parts) > 1 else f"domains.{domain}"
            entries |= self._part(where, part, levels, held_out)
        for family in self._plan.domains[domain].source.families.values():
            entries |= self._environment(family)
        return entries

    def _part(self, where: str, part: Part, levels: str, held_out: bool) -> Fingerprint:
        entries = {f"{where}.weight": Entry(part.config.weight, part.config.weight == 1)}
        if part.tables:
            entries |= self.table(f"{where}.file", part.tables[0])
            if len(part.tables) > 1:
                # To training it matters only that the first file is not split.
                entries |= value_entries({f"{where}.held_out": "a file"})
                if held_out:
                    entries |= self.table(f"{where}.held_out", part.tables[1])
            return entries
        entries |= value_entries({f"{where}.env": part.family.name, f"{where}.{levels}": getattr(part.config, levels)})
        if part.family.config:
            entries |= section_entries(part.family.name, part.family.config)
        # `answer_format` counts only for the environments whose prompts it changes.
        blank = Task(part.family.name, "", "", {})
        if with_answer_format(blank, self._config.answer_format) != blank:
            entries |= value_entries({"answer_format": self._config.answer_format})
        return entries

    def _environment(self, family: TaskFamily) -> Fingerprint:
        """A user's code, and the versions of the environment or of the classes that a user's extends."""
        names = {family.name}
        target_name = self._config.envs.get(family.name, {}).get("_target_")
        target = pkgutil.resolve_name(target_name) if target_name else None
        if isinstance(target, type):
            names.update(base.__name__ for base in target.__mro__)
        entries = value_entries(family.fingerprint)
        for name in sorted(versions.ENVIRONMENTS.keys() & names):
            entries |= version_entry(f"the {name} environment", versions.ENVIRONMENTS[name])
        return entries

    def _folder(self, key: str, folder: Path) -> Fingerprint:
        """A model's folder, less its README and whatever else is not loaded."""
        files = [path for path in folder.iterdir() if MODEL_FILE.fullmatch(path.name) or path.suffix == ".safetensors"]
        files = [path for path in files if path.name not in _PROCESSOR_FILES]
        return content_entry(key, self._digests.total(files), folder)

    def _processor(self, key: str, base: StartingModel) -> Fingerprint:
        """How a pretrained model prepares pictures, if it reads any."""
        if not base.renderer.pictures:
            return {}
        files = [path for path in not_none(base.folder).iterdir() if path.name in _PROCESSOR_FILES]
        entries = content_entry(f"the processor of {key}", self._digests.total(files), base.folder)
        return entries | value_entries({"vision.processor": self._config.vision.processor})
