"""Runs of the real stage cache and publishing, whose stages write a line of text in place of weights."""

import hashlib
import itertools
import json
from dataclasses import asdict, dataclass
from types import SimpleNamespace

from ninefold.evaluation.results import PriceConfig
from ninefold.pipeline.cache.fingerprint import value_entries
from ninefold.pipeline.cache.folders import StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.config import Config
from ninefold.pipeline.graph import Stage, StageGraph
from ninefold.pipeline.run_folder import outputs, safeguards
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from support.files import write_checkpoint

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


def run_toy(run_dir, toy=Toy(), reuse=None, card=None):
    """Returns the names of the stages that were built."""
    built = []
    config = Config(run_dir=str(run_dir), price=PriceConfig(output=toy.price))
    rows = [{"model": "student", "domain": "d", "effort": "e", "harness": "seen", "score": toy.price, "tokens": 1}]
    tracker = SimpleNamespace(results=lambda rows, changed: None)
    with safeguards.locked(run_dir), safeguards.recording_config(run_dir, asdict(config)):
        cache = StageCache(StageFolders(run_dir, reuse))
        graph = _graph(toy, built)
        cache.plan(graph)

        def obtain(stage, inputs, _):
            return cache.obtain(stage.name, stage.fingerprint, inputs, lambda folder: stage.build(folder, inputs))

        finished = graph.run(obtain, [None])
        experts = {("general", effort): finished[f"expert-general-{effort}"] for effort in toy.efforts}
        outputs.publish(config, tracker, cache.folders, finished, rows, finished.get("export"), experts, card)
    return built


def _graph(toy, built):
    def stage(name, setting, sources):
        def build(folder, inputs):
            built.append(name)
            read = [(each.path / "model" / WEIGHTS).read_text() for each in inputs]
            assert all(text.startswith("weights ") and text.endswith(" end") for text in read)
            if name == "eval":
                (folder / "exams.json").write_text(json.dumps(read))
                return
            checkpoints = Checkpoints(CheckpointConfig(keep=1), folder)
            checkpoints.latest()
            write_checkpoint(checkpoints, 1)
            (folder / "model").mkdir()
            (folder / "model/config.json").write_text("{}")
            noise = "" if toy.repeatable else next(_attempts)
            (folder / "model" / WEIGHTS).write_text(weights_text(name, setting, read, noise))
            (folder / "samples.jsonl").write_text("{}\n")

        return Stage(name, sources, value_entries({f"{name}.setting": setting}), build)

    graph = StageGraph()
    sft = stage("sft", toy.sft, [])
    experts = [stage(f"expert-general-{effort}", toy.expert, [sft]) for effort in toy.efforts]
    graph.add(experts)
    graph.products = {expert.name: toy.student is not None for expert in experts}
    if toy.student is not None:
        export = stage("export", 0, [stage("mopd", toy.student, [sft, *experts])])
        graph.add([stage("eval", toy.exam, [export])])
        graph.products["export"] = False
    return graph
