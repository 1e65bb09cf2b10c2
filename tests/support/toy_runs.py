"""Runs of the real stage cache and publishing, whose stages write a line of text in place of weights."""

import hashlib
import itertools
import json
from dataclasses import asdict, dataclass
from types import SimpleNamespace

from ninefold.evaluation.results import PriceConfig
from ninefold.pipeline.cache.fingerprint import named
from ninefold.pipeline.cache.folders import StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.config import Config
from ninefold.pipeline.run_folder import outputs, ownership
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints

WEIGHTS = "model.safetensors"
_attempts = itertools.count()


@dataclass(frozen=True)
class Toy:
    """The settings of a toy run."""

    sft: int = 0
    expert: int = 0
    student: int | None = 0
    """With None, there is no export."""
    exam: int = 0
    price: float = 0.0
    efforts: tuple[str, ...] = ("max", "low")
    repeatable: bool = True
    """Otherwise, as on a GPU, training twice gives two results."""


def weights_text(name, setting, inputs, noise=""):
    return f"weights {name} {hashlib.sha256(repr([setting, inputs, noise]).encode()).hexdigest()[:16]} end"


def expected_weights(toy):
    """By stage, what a repeatable run gives."""
    found = {"sft": weights_text("sft", toy.sft, [])}
    for effort in toy.efforts:
        name = f"expert-general-{effort}"
        found[name] = weights_text(name, toy.expert, [found["sft"]])
    if toy.student is not None:
        found["mopd"] = weights_text("mopd", toy.student, list(found.values()))
        found["export"] = weights_text("export", 0, [found["mopd"]])
    return found


def without_reports(monkeypatch):
    def write_report(config):
        with open(f"{config.run_dir}/report.html", "w") as file:
            file.write("report")

    monkeypatch.setattr(outputs, "write_report", write_report)


def run_toy(run_dir, toy=Toy(), reuse=None):
    """Returns the names of the stages that were built."""
    built = []
    config = Config(run_dir=str(run_dir), price=PriceConfig(output=toy.price))
    rows = [{"model": "student", "domain": "d", "effort": "e", "harness": "seen", "score": toy.price, "tokens": 1}]
    tracker = SimpleNamespace(results=lambda rows, changed: None)
    with ownership.locked(run_dir), ownership.recorded(run_dir, asdict(config)):
        store = StageCache(StageFolders(run_dir, reuse))
        store.plan(lambda: _stages(store, toy, built))
        outputs.publish(config, tracker, store, rows, *_stages(store, toy, built))
    return built


def _stages(store, toy, built):
    def stage(name, setting, inputs):
        def build(folder):
            built.append(name)
            read = [(each.path / "model" / WEIGHTS).read_text() for each in inputs]
            assert all(text.startswith("weights ") and text.endswith(" end") for text in read)
            if name == "eval":
                (folder / "exams.json").write_text(json.dumps(read))
                return
            checkpoints = Checkpoints(CheckpointConfig(keep=1), folder)
            checkpoints.latest()
            checkpoints.save(1, {}, lambda saved: (saved / "learner-00000.safetensors").write_text("moments"))
            (folder / "model").mkdir()
            (folder / "model/config.json").write_text("{}")
            noise = "" if toy.repeatable else next(_attempts)
            (folder / "model" / WEIGHTS).write_text(weights_text(name, setting, read, noise))
            (folder / "samples.jsonl").write_text("{}\n")

        return store.stage(name, named({f"{name}.setting": setting}), inputs, build)

    sft = stage("sft", toy.sft, [])
    experts = {("general", effort): stage(f"expert-general-{effort}", toy.expert, [sft]) for effort in toy.efforts}
    exported = None
    if toy.student is not None:
        exported = stage("export", 0, [stage("mopd", toy.student, [sft, *experts.values()])])
        store.require(exported)
        stage("eval", toy.exam, [exported])
    for expert in experts.values():
        store.require(expert, may_be_pruned=exported is not None)
    return exported, experts
