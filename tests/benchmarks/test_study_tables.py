import json

import pytest

from benchmarks.studies.findings import RunResults, estimate, load_variant
from benchmarks.studies.small_tables import small_figures
from benchmarks.study import SEEDS, run_name
from benchmarks.tables import PAGES, fill_tables, quantisation


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_have_the_tables_that_the_results_files_give(page):
    text = page.read_text()
    assert "<!-- table: " in text
    assert fill_tables(text) == text


def test_an_interval_is_students_t_over_the_seeds():
    assert f"{estimate([0.8, 0.9, 1.0]):.3f}" == "0.900 ± 0.248"


def test_a_difference_is_paired_by_seed_and_needs_every_seed(tmp_path):
    for variant, model, scores in (("recipe", "student", (0.5, 0.7, 0.9)), ("joint", "joint", (0.4, 0.6, 0.8))):
        for seed, score in zip(SEEDS, scores, strict=True):
            assert load_variant(tmp_path, "tiny", variant) is None
            rows = [{"model": name, "harness": "seen", "score": value} for name, value in (("sft", 0), (model, score))]
            (tmp_path / f"{run_name('tiny', variant, seed)}.json").write_text(json.dumps({"rows": rows}))
    change = load_variant(tmp_path, "tiny", "joint").minus(load_variant(tmp_path, "tiny", "recipe"), "score")
    assert f"{change:+.3f}" == "-0.100 ± 0.000"


def test_qat_wins_back_a_share_of_what_quantising_afterwards_loses():
    arms = {"none": (0.8, 1.0), "after": (0.8, 1.4), "mxfp4": (0.7, 1.1)}
    rows = [{"model": quant, "domain": "d", "score": score, "loss": loss} for quant, (score, loss) in arms.items()]
    assert [line[-1] for line in quantisation(rows)[1:]] == ["nothing lost", "75%"]


@pytest.mark.parametrize(
    ("gained", "lost", "student", "held_out", "figures"),
    [
        (32, 0, 0.74, 0.74, ["0.25 ± 0.08", "0.96", "1.00"]),
        # Unpaired, this gain would be within the noise.
        (8, 0, 0.5, 0.3, ["0.06 ± 0.04", "0.00 **missed**", "0.60 **missed**"]),
        (24, 16, 0.6, 0.6, ["0.06 ± 0.10 **missed**", "1.60", "1.00"]),
        (0, 0, 0.5, 0.5, ["0.00 ± 0.00 **missed**", "no gain to keep", "1.00"]),
    ],
)
def test_smalls_figures_say_what_was_missed(gained, lost, student, held_out, figures):
    expert = [1] * gained + [0] * (64 - gained + lost) + [1] * (64 - lost)
    rows = [
        {"model": "student", "domain": "d", "effort": "max", "harness": harness, "score": score}
        for harness, score in (("seen", student), ("held_out", held_out))
    ]
    scores = {"d": {"sft": [0] * 64 + [1] * 64, "expert": expert}}
    assert small_figures(RunResults({"rows": rows}), scores)[1] == ["d", *figures]
