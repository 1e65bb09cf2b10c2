"""`make bench`: a table for each comparison, and then every figure as one line of JSON."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.gpu import trace
from benchmarks.step import workloads
from benchmarks.step.measure import Measurement, measure
from benchmarks.step.workloads import WORKLOADS, Workload
from ninefold.rl.models.hardware import PRECISIONS, choose_device, choose_precision
from ninefold.rl.models.policy import meta_model
from ninefold.rl.models.storage.base import from_pretrained

Figures = dict[str, float]


def against_trl(name: str, steps: int) -> Figures:
    """Time Ninefold and TRL on one workload. For A, also time Ninefold with QAT."""
    workload = WORKLOADS[name]
    ours = measure("ninefold", name, steps)
    theirs = measure("trl", name, steps)
    counts = {step["tokens"] for step in ours.steps + theirs.steps}
    if counts != {workload.prompts * workload.samples * workload.turn_tokens}:
        raise RuntimeError(f"the two sides sampled different numbers of tokens: {counts}")
    seconds = ours.median("seconds")
    rate = peak_matmul_rate()
    figures = {"ratio": theirs.median("seconds") / seconds, **summary("ninefold", ours), **summary("trl", theirs)}
    figures |= {"matrix_gflops": rate / 1e9, "matrix_share": step_flops(workload) / rate / seconds}
    if name == "A":
        quantized = measure("ninefold", name, steps, quant="mxfp4")
        figures |= {"qat_overhead": quantized.median("seconds") / seconds - 1, **summary("qat", quantized)}
    return figures


def prefix_reuse(name: str, steps: int) -> Figures:
    """Time a workload with shared prefixes computed once, and without."""
    on = measure("ninefold", name, steps, share_prefixes=True)
    off = measure("ninefold", name, steps, share_prefixes=False)
    return {"ratio": off.median("seconds") / on.median("seconds"), **summary("on", on), **summary("off", off)}


def partial_rollouts(name: str, steps: int) -> Figures:
    """Measure throughput with partial rollouts, and with each step waiting for all of its episodes.

    Every step counts, the last too, in which partial rollouts finish all that they have put off.
    """
    figures = {}
    for label, share in (("partial", 0.75), ("waiting", 1.0)):
        options = {"partial": {"share": share, "max_staleness": 4}, "rollout": {"tool_threads": 32}}
        result = measure("ninefold", name, 3 * steps, warm_up=0, **options)
        figures[f"{label}_tokens_per_second"] = result.total("tokens") / result.total("seconds")
        figures[f"{label}_staleness"] = max(step["staleness/max"] for step in result.steps)
    return {"ratio": figures["partial_tokens_per_second"] / figures["waiting_tokens_per_second"], **figures}


def overlap(name: str, steps: int) -> Figures:
    """Time a step with one core for sampling and one for learning, as they overlap and as they take turns."""
    figures: Figures = {}
    for label, lag in (("overlapped", 1), ("in_turns", 0)):
        result = measure("ninefold", name, steps + 1, lag=lag, learner_threads=1, rollout={"cpus_per_actor": 1})
        # With a lag the last step samples nothing, which would flatter it.
        figures |= summary(label, replace(result, steps=result.steps[:-1]))
    return {"ratio": figures["in_turns_seconds"] / figures["overlapped_seconds"], **figures}


def scaling(name: str, steps: int) -> Figures:
    """Compare time and memory on A with those on a workload that has more groups."""
    few = measure("ninefold", "A", steps)
    # Memory peaks in the second step, when the optimiser's moments first exist beside the activations.
    many = measure("ninefold", name, 1)
    figures = {"ratio": many.median("seconds") / few.median("seconds"), **summary("few", few), **summary("many", many)}
    return figures | {"few_learner_gb": few.main_peak_gb, "many_learner_gb": many.main_peak_gb}


def summary(label: str, result: Measurement) -> Figures:
    """Return a measurement's median seconds and peak memory, under keys that start with `label`."""
    figures = {f"{label}_seconds": result.median("seconds"), f"{label}_peak_gb": result.peak_gb}
    if "seconds/collect" in result.steps[0]:
        figures[f"{label}_sampling_seconds"] = result.median("seconds/collect")
    return figures


def step_flops(workload: Workload) -> float:
    """Return the FLOPs in a step's matmuls with weights: 2 a weight to sample and 6 to train, with each prompt once."""
    model = meta_model(from_pretrained(workloads.MODEL).config)
    layer_weights = sum(weight.numel() for weight in model.model.layers.parameters())
    prompt_tokens = workload.prompts * workload.prompt_tokens
    sampled_tokens = workload.prompts * workload.samples * workload.turn_tokens
    return 8.0 * (layer_weights * (prompt_tokens + sampled_tokens) + model.lm_head.weight.numel() * sampled_tokens)


def peak_matmul_rate(size: int = 2048) -> float:
    """Return the FLOPs a second in the fastest of some large matmuls."""
    device = choose_device("auto")
    matrix = torch.randn(size, size, device=device).to(PRECISIONS[choose_precision("auto", device)])
    times = []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


COMPARISONS: dict[str, tuple[str, Callable[[str, int], Figures]]] = {
    "A": ("long prompts, against TRL", against_trl),
    "B": ("short prompts, against TRL", against_trl),
    "C": ("four turns, with prefix reuse on and off", prefix_reuse),
    "D": ("a long tail and slow tools, with partial rollouts on and off", partial_rollouts),
    "E": ("one core to sample and one to learn, with overlap on and off", overlap),
    "A10": ("A, with ten times the groups", scaling),
    "G": ("the GPU path at real sizes, traced with no GPU", lambda name, steps: trace.figures()),
}


def main() -> None:
    """Run the comparisons that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(COMPARISONS)}; all by default")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not (default 3)")
    arguments = parser.parse_args()
    if arguments.steps < 1 or set(arguments.workloads) - set(COMPARISONS):
        parser.error(f"choose workloads from {', '.join(COMPARISONS)}, and at least one step")
    results = {}
    for name in arguments.workloads or COMPARISONS:
        title, compare = COMPARISONS[name]
        results[name] = {key: round(value, 3) for key, value in compare(name, arguments.steps).items()}
        print(f"{name}: {title}")
        for key, value in results[name].items():
            print(f"  {key:32}{value:13.2f}", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
