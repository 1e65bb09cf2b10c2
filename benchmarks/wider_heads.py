"""Copy a Qwen3 or Qwen3-MoE export with its heads twice as wide, and the same logits.

    python -m benchmarks.wider_heads runs/tiny-0/export /tmp/wide

vLLM's CPU build takes no head narrower than 32, and `tiny`'s have 16. Zeros go between a head's values, which leaves
each one its RoPE frequency.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM


def widened(name: str, weight: Tensor) -> Tensor:
    """Return a weight for heads of twice the width."""
    module = name.split(".")[-2]
    if module not in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"):
        return weight
    axis = 1 if module == "o_proj" else 0
    wide = torch.stack([weight, torch.zeros_like(weight)], axis + 1).flatten(axis, axis + 1)
    # Each norm's mean square stays the same. Scores then double, and attention divides only by a further root of 2.
    scales = {"q_proj": math.sqrt(2), "k_proj": math.sqrt(2), "q_norm": math.sqrt(0.5)}
    return wide * scales.get(module, 1)


def main() -> None:
    source, target = map(Path, sys.argv[1:])
    shutil.copytree(source, target)
    weights = load_file(source / "model.safetensors")
    wide = {name: widened(name, weight.float()) for name, weight in weights.items()}
    save_file(wide, target / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config |= {"head_dim": 2 * config["head_dim"], "dtype": "float32"}
    (target / "config.json").write_text(json.dumps(config, indent=2))

    tokens = torch.arange(200)[None]
    before, after = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(tokens) for each in (source, target)
    )
    print(f"The largest difference in logits is {(before.logits - after.logits).abs().max():.1e}.")


if __name__ == "__main__":
    main()
