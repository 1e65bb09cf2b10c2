import threading
from dataclasses import replace

import pytest

from ninefold.core import interrupts
from ninefold.pipeline import runner
from ninefold.pipeline.cache.fingerprint import value_entries
from ninefold.pipeline.cache.folders import StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.graph import Stage, StageGraph
from support.runs import smoke_plan


def diamond(left=0):
    top = Stage("top", [], {}, None)
    sides = [Stage("left", [top], value_entries({"left.steps": left}), None), Stage("right", [top], {}, None)]
    graph = StageGraph()
    graph.add([Stage("bottom", sides, {}, None)])
    return graph


def test_a_stage_comes_once_and_after_its_inputs():
    graph = diamond()
    assert list(graph.stages) == ["top", "left", "right", "bottom"]
    with pytest.raises(ValueError, match="two stages are named top"):
        graph.add([Stage("top", [], {}, None)])


def test_stages_that_are_ready_run_at_once_each_on_workers_of_its_own():
    both_running = threading.Barrier(2, timeout=60)
    used = {}

    def obtain(stage, inputs, workers):
        if stage.name in ("left", "right"):
            both_running.wait()
        used[stage.name] = workers
        return f"{stage.name}({' '.join(inputs)})"

    finished = diamond().run(obtain, ["a", "b"])
    assert list(finished) == ["top", "left", "right", "bottom"]
    assert finished["bottom"] == "bottom(left(top()) right(top()))"
    assert {used["left"], used["right"]} == {"a", "b"}


def test_a_stage_that_runs_environments_in_the_driver_gets_the_main_thread():
    both_running = threading.Barrier(2, timeout=60)
    graph = StageGraph()
    graph.add([Stage("sft", [], {}, None, on_main_thread=True), Stage("other", [], {}, None)])

    def obtain(stage, inputs, workers):
        both_running.wait()
        return threading.current_thread() is threading.main_thread()

    assert graph.run(obtain, ["a", "b"]) == {"sft": True, "other": False}


def test_a_failure_interrupts_the_other_stages_and_is_the_one_raised():
    begun = []

    def obtain(stage, inputs, workers):
        begun.append(stage.name)
        if stage.name == "right":
            raise ZeroDivisionError
        while stage.name == "left":
            interrupts.check()

    with pytest.raises(ZeroDivisionError), interrupts.deferred():
        diamond().run(obtain, ["a", "b"])
    assert sorted(begun) == ["left", "right", "top"]


def test_the_printed_graph_says_what_is_cached_and_why_a_stage_is_redone(tmp_path):
    def build(graph, stop_in=None):
        cache = StageCache(StageFolders(tmp_path / "run"))

        def obtain(stage, inputs, _):
            def write(folder):
                if stage.name == stop_in:
                    raise KeyboardInterrupt
                (folder / "out.json").write_text(folder.name)

            return cache.obtain(stage.name, stage.fingerprint, inputs, write)

        graph.run(obtain, [None])

    def printed(graph, run="run", reuse=None):
        return str(StageCache(StageFolders(tmp_path / run, reuse)).plan(graph)).splitlines()

    with pytest.raises(KeyboardInterrupt):
        build(diamond(), stop_in="right")
    assert printed(diamond(left=1)) == [
        "stages: 1 of 4 cached",
        "  top     cached",
        "  left    to redo    <- top",
        "                     because left.steps: 0 -> 1",
        "  right   to resume  <- top",
        "  bottom  to run     <- left, right",
    ]
    build(diamond())
    assert printed(diamond())[0] == "stages: 4 of 4 cached"
    assert printed(diamond(), "other", tmp_path / "run")[-1] == "  bottom  to copy    <- left, right"
    assert not (tmp_path / "other").exists()


def test_the_recipe_chains_each_domains_experts_and_distils_them_all(tmp_path):
    plan = replace(smoke_plan(), config=replace(smoke_plan().config, run_dir=str(tmp_path / "run")))
    recipe, _ = runner.recipe_and_cache(plan)
    inputs = {stage.name: [each.name for each in stage.inputs] for stage in recipe.graph}
    assert inputs["expert-coding-max"] == ["sft", "budgets-coding"]
    assert inputs["expert-coding-low"] == ["expert-coding-high", "budgets-coding"]
    assert inputs["mopd"] == ["warmup", *(stage.name for stage in recipe.experts.values())]
    assert [stage.name for stage in recipe.graph if stage.on_main_thread] == ["sft", "eval-sft"]
    assert str(runner.check(plan)).startswith("stages: 0 of 42 cached\n  sft ")
