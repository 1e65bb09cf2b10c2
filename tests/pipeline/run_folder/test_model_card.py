import json
import shlex
from dataclasses import replace

import pytest
import yaml

from ninefold.pipeline.run_folder.card_text import card_text
from ninefold.rl.models.storage.export import ExportConfig
from support.models import model_config
from support.runs import smoke_plan
from support.toy_runs import Toy, run_toy, without_reports

ROW = {"domain": "general", "effort": "low", "harness": "seen", "n": 4, "ci": [0.3, 0.9], "output_tokens": 7}
ROWS = [ROW | {"model": "sft", "score": 0.25}, ROW | {"model": "export", "score": 0.75}]


def card(family, **changes):
    plan = smoke_plan()
    spec = replace(plan.spec, config=model_config(family), precision="bf16")
    return card_text(replace(plan, config=replace(plan.config, **changes), spec=spec), ROWS)


def command(text, start):
    return next((shlex.split(line) for line in text.splitlines() if line.startswith(start)), None)


def test_a_runs_card_has_its_export_rows_and_no_path(smoke):
    text = (smoke[0] / "export/README.md").read_text()
    rows = [row for row in json.loads((smoke[0] / "results.json").read_text())["rows"] if row["model"] == "export"]
    assert len(rows) == 9
    for row in rows:
        assert f"| {row['domain']} | {row['effort']} | {row['n']} | {row['score']:.3f} |" in text
    assert yaml.safe_load(text.split("---\n")[1])["library_name"] == "transformers"
    assert str(smoke[0].parent) not in text


def test_the_commands_follow_the_format():
    text = card("llama", name="/home/ada/run")
    assert "| general | low | 4 | 0.750 | 0.300 to 0.900 | 7.0 |\n\n" in text
    assert "0.250" not in text
    assert "ada" not in text
    assert command(text, "vllm")[-4:] == ["--tool-call-parser", "hf", "--reasoning-parser", "hf"]

    dense = card("llama", export=ExportConfig("mxfp4"))
    assert json.loads(command(dense, "vllm")[-1]) == {"linear": {"activation": None}}
    assert "response_template" in command(dense, "python -m sglang")
    assert not command(card("qwen3_moe", export=ExportConfig("mxfp4")), "python -m sglang")

    own_code = card("k3_mini")
    assert not command(own_code, "vllm")
    assert "--trust-remote-code" in command(own_code, "transformers serve")


def test_a_card_follows_the_run_and_goes_with_its_export(tmp_path, monkeypatch, caplog):
    without_reports(monkeypatch)
    path = tmp_path / "export/README.md"
    run_toy(tmp_path, card="First.")
    run_toy(tmp_path, card="Second.")
    assert path.read_text().startswith("Second.")
    run_toy(tmp_path, Toy(student=2), card="Second.")
    assert "README" not in caplog.text
    run_toy(tmp_path, Toy(student=None))
    assert not path.parent.exists()


@pytest.mark.parametrize("edit", [lambda text: "Mine.", lambda text: "A" + text, lambda text: text + "More.\n"])
def test_an_edited_card_is_never_replaced(tmp_path, monkeypatch, edit):
    without_reports(monkeypatch)
    path = tmp_path / "export/README.md"
    run_toy(tmp_path, card="First.")
    edited = edit(path.read_text())
    path.write_text(edited)
    for toy in (Toy(), Toy(student=2), Toy(student=None)):
        run_toy(tmp_path, toy, card="Second.")
        assert path.read_text() == edited
