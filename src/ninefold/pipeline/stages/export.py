"""The stage that writes a model for serving."""

import functools
import gc
from pathlib import Path

import torch

from ninefold.core import seeds
from ninefold.harnesses.chat.serving import save_serving_tokenizer
from ninefold.harnesses.sampler import SAMPLED
from ninefold.pipeline.cache.fingerprint import section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.cache.folders import MODEL
from ninefold.pipeline.cache.stage_cache import SCRATCH
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.models.storage.export import describe_decoding, describe_efforts, export, export_dtype, will_pack
from ninefold.rl.models.storage.store import ModelStore


def export_stage(plan: Plan, parts: Fingerprints, student: Stage) -> Stage:
    """The student with any adapter merged in, quantised as it was evaluated."""
    config = plan.config
    dtype = export_dtype(plan.evaluation_spec, packed=will_pack(plan.evaluation_spec, config.export))

    def build(job: StageJob) -> None:
        write = functools.partial(
            _write_export,
            plan.models,
            job.model_of(student),
            job.folder.absolute(),
            quantized=plan.evaluation_spec.quantize,
            packed=config.export.format == "mxfp4",
            dtype=dtype,
        )
        job.backend.run(write)
        save_serving_tokenizer(plan.base.renderer, config.efforts, job.model_folder)
        describe_decoding(job.model_folder, plan.base)
        describe_efforts(job.model_folder, _only_prompt(plan), config.efforts)

    fingerprint = parts.stage("export") | parts.adapters() | parts.prompts
    fingerprint |= section_entries("export", config.export, without=("push_to_hub", "private"))
    fingerprint |= value_entries({"quant": config.quant, "seed": config.seed}) | parts.activations(plan.evaluation_spec)
    fingerprint |= value_entries({"the export's type": str(dtype).removeprefix("torch.")})
    return Stage("export", [student], fingerprint, build)


def _only_prompt(plan: Plan) -> str:
    """Return the system prompt of a run that trains under one harness. A model that has met several needs none."""
    harness = plan.config.harness
    if harness.rotate and (len(harness.train) > 1 or harness.train == [SAMPLED]):
        return ""
    return plan.rotation.draw(seeds.stream(plan.config.seed, "export")).prompt


def _write_export(
    store: ModelStore, model: Path, folder: Path, *, quantized: bool, packed: bool, dtype: torch.dtype
) -> None:
    _make_room()
    if store.lora:
        store.save_whole(folder / SCRATCH, store.load(model))
        model = folder / SCRATCH
        _make_room()
    export(model, folder / MODEL, quantized=quantized, packed=packed, dtype=dtype, weights_only=store.weights_only)


def _make_room() -> None:
    """An export may hold a whole model in fp32, and earlier ones may linger in reference cycles."""
    gc.collect()
    return_freed_memory()
