"""What the export's model card says: how the model was trained, its scores, and how to serve it."""

import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch

from ninefold.core.redaction import redacted
from ninefold.evaluation.results import ResultRow
from ninefold.harnesses.chat.response_template import response_template
from ninefold.pipeline.plan import Plan
from ninefold.rl.models.families.base import DENSE_MLP
from ninefold.rl.models.families.registry import family_of
from ninefold.rl.models.storage.declarations import describe_quantization
from ninefold.rl.models.storage.export import export_dtype, will_pack
from ninefold.rl.models.vision.pretrained import WHOLE, whole_config

_TEMPLATE = resources.files("ninefold.pipeline.run_folder").joinpath("card.md.jinja").read_text()


def card_text(plan: Plan, rows: Sequence[ResultRow]) -> str:
    """Write the card. It names no file, address or prompt of the run's, since it may be published."""
    config = plan.config
    spec = plan.evaluation_spec
    packed = will_pack(spec, config.export)
    is_from_hub = plan.base.folder is not None and not Path(config.model).is_dir()
    fields: Mapping[str, Any] = (response_template(plan.base.renderer) or {}).get("fields", {})
    repository = config.export.push_to_hub

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    text = environment.from_string(_TEMPLATE).render(
        title=repository or (config.name if re.fullmatch(r"[\w.-]+", config.name, re.ASCII) else "export"),
        repository=repository,
        model=repository or ".",
        base=config.model if is_from_hub else None,
        is_from_scratch=plan.base.folder is None,
        model_type=(whole_config(spec.config) if hasattr(spec.config, WHOLE) else spec.config).model_type,
        reads_pictures=plan.base.renderer.pictures is not None,
        stages=config.stages,
        quant=config.quant,
        formats=describe_quantization(weights_only=spec.weights_only),
        packed=packed,
        is_dense=family_of(spec.config).packed_modules == DENSE_MLP,
        is_fp32=export_dtype(spec, packed=packed) == torch.float32,
        has_code=spec.config.is_remote_code(),
        efforts=list(config.efforts) if any(config.efforts.values()) else [],
        parses_calls="tool_calls" in fields,
        parses_thinking=not fields.keys().isdisjoint(("reasoning_content", "thinking")),
        rows=[row for row in rows if row["model"] == "export"],
    )
    return str(redacted(text))
