import errno
import json
import os
import shutil
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from ninefold.evaluation.report import charts
from ninefold.evaluation.report.runs import Run
from support.files import read_jsonl, write_jsonl

ATTACK = "<script>document.title = 'run'</script></pre><img src=x onerror=\"document.title = 'run'\">"


@pytest.fixture
def visit():
    """Opens a file in Chromium, and fails the test if the page asks for anything else."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        requested = []
        page.on("request", lambda request: requested.append(request.url))

        def open_file(path):
            page.goto(path.as_uri())
            assert [url for url in requested if not url.startswith("data:")] == [path.as_uri()]
            assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
            return page

        yield open_file


def copy(smoke, folder):
    return shutil.copytree(smoke[0], folder, symlinks=True, ignore=shutil.ignore_patterns("model", "wandb"))


def cell(row):
    star = "*" if "stalled" in row else ""
    return f"{row['score']:.2f}{star} ({row['tokens']:.1f})"


def test_a_run_ends_with_a_report_of_its_results(smoke, visit):
    page = visit(smoke[0] / "report.html")
    results = json.loads((smoke[0] / "results.json").read_text())
    shown = {(row["domain"], row["model"], row["effort"]): row for row in results["rows"] if row["harness"] == "seen"}
    assert page.locator("#scores td[title]").all_inner_texts() == [
        cell(shown[domain, model, effort])
        for domain in ("general", "agents", "coding")
        for model in ("sft", "expert", "student")
        for effort in ("max", "high", "low")
    ]
    assert page.locator("#harnesses td b").count() == 9
    samples = read_jsonl(smoke[0] / "stages" / results["stages"]["eval-student"]["folder"] / "samples.jsonl")
    student = page.locator("#trajectories > details").first
    assert student.locator("pre").first.text_content() == samples[0]["text"].replace("\r", "\n")
    rewards = [float(title) for title in student.locator("pre span").evaluate_all("all => all.map(e => e.title)")]
    ratios = [ratio for sample in samples for _, ratio in sample["spans"] if ratio is not None]
    assert any(ratios)
    assert rewards == pytest.approx([max(-5, min(5, ratio)) for ratio in ratios], abs=0.006)


def test_runs_are_compared_and_a_models_text_stays_text(smoke, tmp_path, ninefold, visit):
    run = copy(smoke, tmp_path / "run")
    other = copy(smoke, tmp_path / "<i>$x^$ 问")
    (path,) = run.glob("stages/eval-student-*/samples.jsonl")
    first = read_jsonl(path)[0] | {"reason": ATTACK, "harness": ATTACK, "text": ATTACK + "\ud800"}
    spans = [[ATTACK, None], [ATTACK, 99.0], ["x", -1.0]]
    write_jsonl(path, [first | {"spans": spans}, first | {"spans": None}])
    assert ninefold("report", "run_dir=run", f"compare=['{other.name}']")[:2] == (0, "run/report.html\n")
    page = visit(run / "report.html")
    assert (page.title(), page.locator("script, i").count()) == ("run - Ninefold", 0)
    assert page.locator("pre").all_text_contents()[:2] == [ATTACK * 2 + "x", ATTACK + "?"]
    liked, disliked = page.locator("pre").first.locator("span").all()
    assert (liked.get_attribute("title"), disliked.get_attribute("title")) == ("+5.00", "-1.00")
    colours = [span.evaluate("span => getComputedStyle(span).backgroundColor") for span in (liked, disliked)]
    assert colours == ["rgba(0, 114, 178, 0.65)", "rgba(213, 94, 0, 0.5)"]
    assert page.locator("#scores td", has_text=f"{other.name}: student").count() == 3


@pytest.mark.parametrize("tokens", [(45, 32, 26), (45, 44.5, 26), (30, 30, 30)])
def test_the_names_of_efforts_do_not_cover_each_other(tokens):
    cell = {"domain": "agents", "harness": "seen", "score": 0.8, "ci": [0.7, 0.9]}
    lengths = dict(zip(("max", "high", "low"), tokens, strict=True))
    rows = [
        cell | {"model": model, "effort": effort, "tokens": length}
        for model in ("sft", "expert", "student")
        for effort, length in lengths.items()
    ]
    run = Run("run", [row | {"domain": domain} for domain in "abc" for row in rows], {}, {}, {}, {})
    figure = Figure(layout="constrained")
    charts.score_against_tokens.__wrapped__(figure, [run])
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert sorted(name for label in labels for name in label.get_text().split()) == sorted(lengths)
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(labels, 2))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("", "run_dir: name"),
        ("run_dir=absent", "run_dir: absent is not a finished run"),
        ("run_dir=cut", "run_dir: cannot read cut/results.json"),
        ("run_dir=later", "newer version"),
        ("run_dir=cut compare=[1,2,3,4,5,6,7,8,9,10]", "compare: takes at most 9"),
    ],
)
def test_a_folder_that_cannot_be_reported_is_named(ninefold, tmp_path, words, named):
    for name, text in (("cut", '{"format": 1, "ro'), ("later", '{"format": 2}')):
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_text(text)
    status, _, errors = ninefold("report", *words.split())
    assert (status, named in errors) == (2, True), errors


@pytest.mark.parametrize(("number", "status"), [(errno.EROFS, 2), (errno.EACCES, 2), (errno.ENOSPC, 1)])
def test_a_disk_that_cannot_be_written_gets_one_line(ninefold, tmp_path, monkeypatch, number, status):
    def refuse(path, mode="r", *more, open_file=Path.open, **options):
        if "w" in mode:
            raise OSError(number, os.strerror(number), path)
        return open_file(path, mode, *more, **options)

    (tmp_path / "results.json").write_text('{"format": 1, "seconds": 0, "rows": [], "stages": {}}')
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "report.html").write_text("the old one")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        got, _, errors = ninefold("report", f"run_dir={tmp_path}")
    assert (got, errors.count("\n")) == (status, 1)
    assert os.strerror(number) in errors
    assert (tmp_path / "report.html").read_text() == "the old one"


def test_show_names_a_run_whose_stages_cannot_be_read(ninefold, tmp_path):
    (tmp_path / "cut/stages/sft-0").mkdir(parents=True)
    (tmp_path / "cut/stages/sft-0/stage.json").write_text('{"na')
    status, _, errors = ninefold("show", "run_dir=cut")
    assert (status, "run_dir: cannot read the stages of cut" in errors) == (2, True)
