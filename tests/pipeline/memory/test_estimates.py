"""The GPU experiments fit the hardware that they are for, and the manual's table is the plan's."""

from ninefold.pipeline.memory.fitting import checked_plan
from ninefold.pipeline.memory.hardware import GB
from ninefold.pipeline.memory.holdings import Part, Phase
from support.files import ROOT
from support.memory import described, real_config
from support.runs import renderer

NODE = ["hardware.gpus=8", "hardware.gpu_gb=80", "hardware.host_gb=512"]
SERVERS = "rollout.vllm.urls=[http://127.0.0.1:1,http://127.0.0.1:2,http://127.0.0.1:3,http://127.0.0.1:4]"
CLUSTER = [*NODE, "hardware.nodes=2", SERVERS]
ONE_GPU = [*NODE, "hardware.gpus=1", "learner.ranks=1", "rollout.actors=1", "lora.rank=16"]
COLUMNS = {
    "`gpu`": ("gpu", NODE),
    "`gpu` with Qwen3-8B": ("gpu", [*NODE, "model=Qwen/Qwen3-8B"]),
    "`gpu` on one GPU, with LoRA": ("gpu", ONE_GPU),
    "`gpu_cluster`": ("gpu_cluster", CLUSTER),
}
ROWS = {
    "Master weights and optimiser state": (Part.MASTERS, Part.OPTIMIZER),
    "Working copy, and LoRA's base": (Part.WORKING_COPY, Part.BASE),
    "Teachers": (Part.TEACHERS,),
    "Learning: gradients and gathered layers": (Part.GRADIENTS, Part.GATHERED),
    "Learning: activations and logits": (Part.ACTIVATIONS, Part.LOGITS),
    "Sampling: the engine's weights and KV cache": (Part.ENGINE_WEIGHTS, Part.KV_CACHE),
}


def figures(experiment, words):
    """Return a column of the table. A setting that does not fit is refused."""
    plan = checked_plan(described(*words, experiment=experiment))
    gpu = plan.devices[0]
    column = {}
    for label, parts in ROWS.items():
        moment = gpu.heaviest(Phase.SAMPLING if label.startswith("Sampling") else Phase.LEARNING)
        column[label] = sum(moment.parts[part] for part in parts)
    column["**Peak on a GPU**"] = gpu.peak.total
    column["**Peak on a host**"] = max(own.peak.total for own in plan.devices if not own.is_gpu)
    return column


def test_the_gpu_experiments_fit_and_the_manual_has_their_plans():
    columns = [figures(*setting) for setting in COLUMNS.values()]
    lines = [f"| GB | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"]
    lines += [f"| {label} | {' | '.join(f'{each[label] / GB:.1f}' for each in columns)} |" for label in columns[0]]
    table = "\n".join(lines)
    assert table in (ROOT / "docs/clusters.md").read_text(), f"docs/clusters.md should have this table:\n{table}"


def test_check_gives_the_same_peak_from_the_experiments_own_tasks(ninefold, long_trial):
    renderer().tokenizer.save_pretrained("model")
    real_config("Qwen/Qwen3-4B").save_pretrained("model")
    status, output, errors = ninefold("check", "experiment=gpu", "model=model", *NODE)
    assert status == 0, errors
    assert f"GPUs 0-7: peak {figures('gpu', NODE)['**Peak on a GPU**'] / GB:.1f} GB of 80.0" in output, output
