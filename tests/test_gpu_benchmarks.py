"""The GPU path's budgets of launches, syncs and memory, and `make gpu-check`."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.gpu import check, models, trace
from support.pretend import Work


@pytest.mark.parametrize(("name", "budget"), [("Qwen3-4B", 900), ("Qwen3-30B-A3B", 2000)])
def test_a_decoding_step_keeps_to_its_launches_and_waits_once(name, budget):
    # Every layer costs the same, so two shallow models give the count at the real depth.
    one, two = (trace.decoding_step(models.model_config(name, num_hidden_layers=n), 2040) for n in (1, 2))
    per_layer = two.launches.total() - one.launches.total()
    assert one.launches.total() + (models.SHAPES[name]["num_hidden_layers"] - 1) * per_layer <= budget
    assert two.launches["fake_quantize"] == 4
    assert two.syncs.total() == 1


@pytest.mark.parametrize(("part", "block_pairs"), [(trace.prefill, 0), (trace.learning, (32768 // 128) ** 2)])
def test_no_tensor_at_32k_is_quadratic_but_the_lists_of_attentions_blocks(part, block_pairs):
    config = models.model_config("Qwen3-30B-A3B", num_hidden_layers=1, vocab_size=4096)
    _, largest, quadratic = trace.growth(part, config, 32768)
    assert 0 < largest < 32768**2
    assert quadratic <= block_pairs


def test_a_quadratic_tensor_is_found_behind_larger_ones_of_the_same_op():
    def masked(config, context):
        with Work() as work:
            torch.ones(context, 500, device="meta")
            torch.ones(10**6, device="meta")
            torch.ones(context, context, device="meta")
        return work

    assert trace.growth(masked, None, 100)[1:] == (50_000, 10_000)


def test_a_part_that_hangs_or_fails_keeps_its_figures_and_stops_no_other():
    def shell(script):
        return ["sh", "-c", script]

    hangs = shell("""trap '' INT; sleep 60 & echo '{"figures": {"child": '$!'}}'; wait""")
    rounds = [
        check.Round({"hangs": hangs, "fails": shell("echo out of memory; exit 1")}, share=2),
        check.Round({"works": shell("""echo noise; echo '{"figures": {"seconds": 2}}'""")}, share=98),
    ]
    first, second = check.run_rounds(rounds, seconds=60)
    assert first["hangs"]["status"] == "timed out"
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(first["hangs"]["child"]).status() != psutil.STATUS_SLEEPING
    assert (first["fails"]["status"], first["fails"]["output"]) == ("failed", ["out of memory"])
    assert (second["works"]["status"], second["works"]["seconds"]) == ("ok", 2)
    assert check.headline({"rl_step": second["works"], "plain_rl_step": first["fails"]})["rl_step_ratio"] is None


def test_the_tests_figures_outlive_a_crash_of_pytest(tmp_path):
    tests = {"good": "pass", "bad": "assert 1 == 2", "skipped": "pytest.skip()", "crash": "os._exit(1)"}
    lines = ["import os, pytest", *(f"def test_{name}(): {body}" for name, body in tests.items())]
    (tmp_path / "test_it.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu.pytest_figures", f"--rootdir={tmp_path}"]
    result = check.run_part([*command, str(tmp_path)], seconds=60)
    assert [result[key] for key in ("status", "passed", "skipped", "failed")] == ["failed", 1, 1, 1]
    assert "assert 1 == 2" in "".join(lines for key in result if key.endswith("test_bad") for lines in result[key])


def test_the_rehearsal_runs_every_part(long_trial, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.check", "--rehearse", "--seconds", "3000"]
    status = subprocess.run(command, env=os.environ | {"OUT": str(tmp_path)}).returncode
    results = json.loads((tmp_path / "gpu-check-rehearsal.json").read_text())
    assert status == 0, results
    parts = results["parts"]
    assert parts["tests"]["passed"]
    assert parts["rl_step"]["tokens"] == parts["plain_rl_step"]["tokens"]
    assert min(results[key] for key in check.headline({})) > 0
