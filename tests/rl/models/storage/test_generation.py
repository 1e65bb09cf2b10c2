import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.export import describe_decoding, export
from ninefold.rl.models.storage.store import ModelStore
from support.pretrained import pretrained


def checkpoint(tmp_path, **defaults):
    """Save a base that has these sampling defaults, and an end token that is not its template's."""
    pretrained(tmp_path / "base", context=64)
    path = tmp_path / "base/config.json"
    config = json.loads(path.read_text())
    config["eos_token_id"] = 256
    path.write_text(json.dumps(config))
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"eos_token_id": 256, **defaults}))
    base = from_pretrained(str(tmp_path / "base"))
    ModelStore(base).save_whole(tmp_path / "checkpoint", base.load())
    return base, tmp_path / "checkpoint"


def test_with_no_defaults_generate_samples_from_the_whole_vocabulary_past_20_tokens(tmp_path):
    base, folder = checkpoint(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([[1, 2, 3]])
    steps = model.generate(
        prompt, eos_token_id=[], output_scores=True, output_logits=True, return_dict_in_generate=True
    )
    assert len(steps.scores) == 64
    assert torch.equal(steps.scores[0], steps.logits[0])
    assert steps.sequences[0, 3:].tolist() != [logits.argmax() for logits in steps.logits]
    # SGLang refuses 0, and transformers -1.
    assert model.generation_config.top_k == base.config.vocab_size


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20, "top_p": 1.0}),
        ({"temperature": 0.7, "repetition_penalty": 1.1}, {"do_sample": True, "repetition_penalty": 1.1}),
        ({"do_sample": False, "temperature": 0.6}, {"do_sample": False, "temperature": 0.6, "top_k": None}),
        ({"max_length": 48}, {"max_length": 48, "max_new_tokens": None}),
        ({"max_length": 20}, {"max_length": None, "max_new_tokens": 64}),
    ],
)
def test_a_bases_defaults_reach_checkpoints_and_exports(own, expected, tmp_path):
    base, folder = checkpoint(tmp_path, **own)
    export(folder, tmp_path / "export", quantized=False, packed=False)
    for each in (folder, tmp_path / "export"):
        sampling = GenerationConfig.from_pretrained(each)
        assert {key: getattr(sampling, key) for key in expected} == expected
        assert sampling.eos_token_id == [base.renderer.end_of_turn, 256]
        assert json.loads((each / "config.json").read_text())["eos_token_id"] == base.renderer.end_of_turn


def test_an_export_has_them_though_its_checkpoint_is_from_the_first_release(tmp_path):
    base, folder = checkpoint(tmp_path, do_sample=True, temperature=0.6)
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 257]}')
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(": 257", ": 256"))
    export(folder, tmp_path / "export", quantized=False, packed=False)
    describe_decoding(tmp_path / "export", base)
    assert GenerationConfig.from_pretrained(tmp_path / "export").temperature == 0.6
    assert json.loads((tmp_path / "export/config.json").read_text())["eos_token_id"] == 257


@pytest.mark.parametrize("packed", [True, False])
def test_files_have_the_modes_that_the_umask_gives(packed, tmp_path):
    before = os.umask(0o027)
    try:
        _, folder = checkpoint(tmp_path)
        export(folder, tmp_path / "export", quantized=True, packed=packed)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in [*folder.iterdir(), *tmp_path.glob("export/*")]} == {0o640}
