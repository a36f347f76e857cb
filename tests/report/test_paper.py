"""The table for a paper, its LaTeX, and plots as files."""

import json
import re
import shutil
import statistics
import subprocess
from xml.etree import ElementTree

import pytest

from batchyard.report.entries import read_run
from batchyard.report.latex import escaped
from batchyard.report.tables import tabulate

from support.records import write_run
from support.scored_runs import Lab
from support.user import result

SEEDS = ("--mean-over", "trainer.seed")
NASTY = r"[*] \input{x} 50% $a_b$ #1 ~^ <&|> --"
LONG = "Translate {source_language} into {target_language}, and say nothing else.\n{input}\n{output}"

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(user, planned, tiny_model):
    return Lab(user, planned, tiny_model)


@pytest.fixture
def table(user, cli):
    def rows_and_caption(*words):
        """The first table's rows from its last heading on."""
        cli("report", *words, "--latex", "table.tex")
        text = (user.cwd / "table.tex").read_text().partition(r"\end{table")[0]
        head, _, body = text.partition("\\midrule\n")
        lines = [head.splitlines()[-1], *body.partition(r"\bottomrule")[0].splitlines()]
        return [line.removesuffix(r" \\").split(" & ") for line in lines], re.search(r"\\caption.*", text)[0]

    return rows_and_caption


def marks(row):
    return "".join("†" if r"\dagger" in cell else "‡" if r"\ddagger" in cell else "." for cell in row[-4:])


@pytest.fixture
def compiled(user):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdfLaTeX and Poppler are not installed. `make test-all` installs them.")

    def text_of(body):
        preamble = r"\documentclass[a4paper,twocolumn]{article}\usepackage{booktabs,graphicx}\textwidth=16cm"
        user.write("paper.tex", preamble + r"\begin{document}" + body + r"\end{document}")
        words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
        done = subprocess.run(words, cwd=user.cwd, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
        return subprocess.check_output(["pdftotext", "-layout", user.cwd / "paper.pdf", "-"], text=True)

    return text_of


def test_rates_by_seeds_and_a_baseline_on_two_pairs_are_one_table(lab, table, cli):
    runs = lab.sweep(baseline=0.5)
    (headings, base, low, high), caption = table(*SEEDS)
    assert headings == ["system", r"learning\_rate", *["chrF", r"TER $\downarrow$"] * 2]
    assert [row[:2] for row in (base, low, high)] == [
        ["base", ""],
        *([r"a\_b \& \{c\}", x] for x in ("0.0001", "0.0010")),
    ]
    found = [result(run.dir)["sets"][1]["ter"] for run in runs[3:]]
    mean, deviation = statistics.fmean(found), statistics.stdev(found)
    assert high[-1].startswith(rf"\textbf{{{mean:.1f}}}{{\scriptsize\,$\pm$\,{deviation:.1f}}}")
    assert [(str(row).count("textbf"), marks(row)) for row in (base, low, high)] == [(0, "....")] * 2 + [(4, "††††")]
    assert (
        "better than base in every run" in caption
        and escaped(result(runs[0].dir)["sets"][0]["ter_signature"]) in caption
    )

    row = json.loads(cli("report", *SEEDS, "--json").stdout)[1]
    assert row["runs"] == [run.id for run in runs[3:]]
    assert (row["sets"][1]["ter"], row["sets"][1]["ter_std"]) == pytest.approx((mean, deviation))


@pytest.mark.slowest
def test_the_table_compiles_with_a_users_text_in_it(lab, table, compiled):
    lab.sweep(baseline=0.5)
    lab.score("org/other", 0.7, name=f"{NASTY} Đurđa")
    table(*SEEDS)
    text = compiled(r"\input{table}")
    assert all(said in text for said in (r"[*] \input{x} 50% $a", "<&|> --", "R&D", "& {c}", "nrefs:1|"))


def test_the_baseline_is_the_runs_own_the_untrained_model_or_the_named_one(lab, table):
    tuned, base = lab.score(lab.train(), 0.9), lab.score("org/base", 0.5)
    assert [(row[0], marks(row)) for row in table()[0][1:]] == [("base", "...."), (lab.tuned, "††††")]
    assert [marks(row) for row in table("--baseline", tuned.id)[0][1:]] == ["....", "‡‡‡‡"]

    with_own, other = lab.score(lab.train(1e-3), 0.95, baseline=0.5), lab.score("org/other", 0.1)
    for names in ((with_own, other), (with_own, other, base)):
        rows, _ = table(*(run.id for run in names))
        assert [(row[0], marks(row)) for row in rows[1:]] == [("base", "...."), (lab.tuned, "††††"), ("other", "‡‡‡‡")]
    rows, _ = table(with_own.id, "--baseline", other.id)
    assert [(row[0], marks(row)) for row in rows[1:]] == [("other", "...."), ("base", "††††"), (lab.tuned, "††††")]


def test_a_mean_is_marked_only_if_every_run_is_and_leaves_out_a_failed_run(lab, table, cli):
    for seed, quality in enumerate((0.9, 0.9, 0.5)):
        lab.score(lab.train(1e-4, seed), quality, baseline=0.5)
        lab.score(lab.train(1e-3, seed), 0.9, seed, baseline=0.5, failure="a bug" * (seed == 2))
    (_, _, unsteady, fewer), caption = table(*SEEDS)
    assert (marks(unsteady), marks(fewer)) == ("....", "††††") and "=0.001 has 2." in caption
    assert "a bug" in cli("report", *SEEDS).stdout
    assert "Did you mean trainer.seed" in cli("report", "--mean-over", "trainer.sed", status=2).stderr
    assert "no two completed runs differ" in cli("report", "--mean-over", "trainer.optim,peft", status=2).stderr


def test_a_baseline_has_its_own_decoding_and_its_own_outputs_cut_short(lab, table):
    model, counts = lab.train(), {"cut_short": 1, "cut_short_baseline": 7}
    for beams, sets in ((1, {"a": "hr"}), (4, {"b": "de"})):
        lab.score(model, 0.9, baseline=0.5, sets=sets, counts=counts, generation={"num_beams": beams})
    (headings, *rows), caption = table()
    assert headings[:3] == ["system", r"num\_beams", "chrF"]
    assert [row[:2] for row in rows] == [[name, beams] for name in ("base", lab.tuned) for beams in "14"]
    assert r"7 for base num\_beams=4; 1 for" in caption


def test_each_training_has_a_curve_of_its_own(lab, user):
    models = [lab.train(data={"max_examples": count}) for count in (10, 20)]
    runs = [lab.score(f"{model}@{step}", step / 5 + n / 10) for n, model in enumerate(models) for step in (2, 4)]
    (scores,) = tabulate([read_run(run, "completed") for run in runs])
    assert [[step for step, _ in curve] for curve in scores.comparison.by_step().values()] == [[2, 4], [2, 4]]


def test_a_model_for_each_pair_is_one_row_and_a_template_is_a_column(lab, table, cli):
    models = {language: lab.train(data={"target_lang": language}) for language in ("hr", "de")}
    for template, language in (("{input} = {output}", "hr"), (LONG, "de"), (LONG, "hr"), ("{input} = {output}", "de")):
        lab.score(models[language], 0.5, sets={language: language}, prompt={"templates": [template]})
    (headings, *rows), caption = table()
    assert headings[:2] == ["system", "templates"] and [row[1] for row in rows] == [r"\#1", r"\#2"]
    assert "--" not in rows[0] + rows[1] and "say nothing else" in caption

    # Also where another key would tell the runs apart.
    trained = [lab.train(rate, name="mine", prompt={"templates": [LONG + str(rate)]}) for rate in (0.1, 0.2)]
    assert cli("report", *trained).stdout.split()[:4] == ["name", "id", "templates", "learning_rate"]


@pytest.mark.slowest
def test_a_scaling_study_goes_into_a_proposal(user, planned, table, compiled):
    specs = planned("experiment=strong-scaling", "cluster=leonardo", "cluster.account=a")
    for place, (spec, speed) in enumerate(zip(specs, (10e3, 19e3, 36e3, 64e3), strict=True)):
        write_run(user, f"n{place}", spec, {"tokens_per_second": speed, "step_time_ms": 64 * 2048e3 / speed})
    (headings, *_, last), caption = table("--tokens", "15B")
    shown = dict(zip(headings, last, strict=True))
    assert [shown[key] for key in ("nodes", "GPUs", "speed-up", "efficiency")] == ["8", "32", "6.40", r"80.0\%"]
    assert "under ZeRO-3 on leonardo" in caption
    text = compiled(r"\input{table}")
    hours = 15e9 / 64e3 / 3600
    assert "for 15B tokens" in text and re.search(
        rf"8 +32 +ZeRO-3 .* {hours:.1f} +{32 * hours:,.0f} +{256 * hours:,.0f}", text
    )


@pytest.mark.slowest
def test_plots_are_files_for_print(user, lab, cli, compiled):
    model = lab.train(name=NASTY)
    for step in (10, 2, 4):
        lab.score(f"{model}@{step}", step / 11, sets={"../news": "hr"})
    cli("report", "--plots", "plots")
    stems = [f"evaluation-{name}-on-news{kind}" for name in ("chrf", "ter") for kind in ("", "-by-step")]
    losses = ("training-training-loss", "training-validation-loss")
    expected = {f"{stem}.{suffix}" for stem in (*stems, *losses) for suffix in ("svg", "pdf")}
    assert {path.name for path in (user.cwd / "plots").iterdir()} == expected
    assert ElementTree.parse(user.cwd / "plots/training-training-loss.svg").getroot().get("width") == "237.6pt"
    assert "Type 3" not in subprocess.check_output(["pdffonts", user.cwd / "plots" / f"{stems[1]}.pdf"], text=True)
    text = compiled(rf"\noindent\includegraphics[width=\columnwidth]{{plots/{stems[1]}}}")
    assert all(said in text for said in ("chrF", "step", NASTY))
