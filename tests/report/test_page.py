"""The HTML page, in Chromium with no network."""

import json
import math
import os
import shutil

import pytest
from sacrebleu import CHRF

from batchyard.runs import files
from batchyard.spec.yaml_files import read_yaml

from support.records import write_run
from support.scored_runs import Lab
from support.user import REPO

MARKUP = """<img src=x onerror="document.title='hit'"><script>document.title='hit'<svg onload=alert(1)> &amp; č"""
SERVING = REPO / "conf/action/serving.yaml"
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --disable-dev-shm-usage --window-size=1280,900"
)
_CURVES = "return [...document.querySelectorAll('polyline')].map(one => [one.textContent, one.getAttribute('stroke')])"
_TEXT_OUTSIDE_ITS_PLOT = """
return [...document.querySelectorAll('svg text')].filter(text => {
  const inner = text.getBoundingClientRect(), outer = text.closest('svg').getBoundingClientRect();
  return inner.left < outer.left - 1 || inner.right > outer.right + 1 || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
}).map(text => text.textContent)
"""


@pytest.fixture
def browser():
    from selenium import webdriver

    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        message = "Chromium and its driver are not installed."
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in [*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.set_network_conditions(offline=True, latency=0, throughput=0)
        yield chromium


@pytest.mark.slow
def test_the_page_shows_its_plots_and_keeps_markup_as_text(user, planned, cli, browser):
    words = ("action=command", "command.line=true", "cluster=leonardo", "cluster.account=a", "resources.nodes=1,2,4,8")
    *specs, largest = planned(*words)
    for spec, speed in zip(specs, (1000.0, 1800.0, 3000.0), strict=True):
        losses = [{"step": step, "loss": math.nan if step == 7 else 9 / step**0.3} for step in range(1, 2000)]
        write_run(user, f"n{speed:.0f}", spec, {"tokens_per_second": speed, "peak_memory_gib": 40.0}, steps=losses)
    write_run(user, "oom", largest, failure="out of memory")
    scores = {"bleu": 20.0, "bleu_low": 18.0, "bleu_high": 23.0}
    action = specs[0]["action"] | {"name": "evaluation", "leaves": ["scores"]}
    spec = specs[0] | {"experiment": MARKUP, "name": MARKUP, "action": action}
    scored = write_run(user, MARKUP, spec, scores | {MARKUP: 1.0, "sets": [scores | {"name": MARKUP}]})
    files.append_json_lines(scored.predictions_file, [{"source": f"</td></table>{MARKUP}", "hypothesis": "=1+1"}])
    loads = [
        {
            "name": f"concurrency {n}",
            "concurrency": n,
            "output_tokens_per_second": 40.0 * n**0.7,
            "output_tokens_per_second_std": 3.0,
            "ttft_ms_p50": 30.0 + n,
        }
        for n in (1, 4, 16)
    ]
    spec = specs[0] | {
        "action": specs[0]["action"] | {"name": "serving", "table": read_yaml(SERVING)["action"]["table"]}
    }
    served = write_run(user, "served", spec, loads[-1] | {"sets": loads})
    gpus = [{"gpu": 0, "use_percent": 80}, {"gpu": 1, "use_percent": 0}]
    files.append_json_lines(
        served.attempt(1).usage_file(0), [{"time": 60 * n, "node": "n1", "gpus": gpus} for n in range(9)]
    )
    cli("report", "--html", "page.html", "--tokens", "1B")

    browser.get_log("performance")
    browser.get(address := (user.cwd / "page.html").as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    assert [
        event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"
    ] == [address]
    assert browser.get_log("browser") == []
    assert browser.find_elements("css selector", "script, img, [onload], [onerror], [src], [href]") == []
    assert browser.title == f"Report: {MARKUP}, command, serving"
    assert {f"{MARKUP}-0123456789", f"</td></table>{MARKUP}", "=1+1", "out of memory", "75.0%"} <= set(
        browser.execute_script("return [...document.querySelectorAll('td')].map(cell => cell.textContent)")
    )

    figures = {figure.text.splitlines()[0]: figure for figure in browser.find_elements("tag name", "figure")}
    assert list(figures) == [
        f"BLEU on {MARKUP}",
        "Strong scaling: speed-up",
        "Strong scaling: efficiency",
        "Speed",
        "Peak memory of a device",
        "Projected cost",
        "Output speed",
        "Output speed by concurrency",
        "Time to the first token",
        "Training loss",
        "GPU use on the first node",
    ]
    assert all(figure.find_elements("class name", "axis") for figure in figures.values())
    assert "for 1B tokens" in browser.find_element("tag name", "body").text
    assert "served-0123456789: GPU 1 on n1 was idle throughout." in browser.find_element("tag name", "body").text

    def boxes(title, tag):
        return [shape.rect for shape in figures[title].find_elements("tag name", tag)]

    widths = [box["width"] for box in boxes("Speed", "rect")]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 1.8, 3], rel=0.01)
    assert "out of memory" in figures["Speed"].text
    assert [box["width"] > 300 and box["height"] > 100 for box in boxes("Training loss", "polyline")] == [True] * 3
    (interval,), (dot,) = (boxes(f"BLEU on {MARKUP}", tag) for tag in ("path", "circle"))
    assert (dot["x"] + dot["width"] / 2 - interval["x"]) / interval["width"] == pytest.approx(2 / 5, abs=0.02)
    assert browser.execute_script(_TEXT_OUTSIDE_ITS_PLOT) == []


@pytest.mark.slow
def test_a_sweeps_page_opens_with_its_scores_and_keeps_each_colour(user, planned, cli, browser, tiny_model):
    lab = Lab(user, planned, tiny_model)
    for rate, quality in ((1e-4, 0.5), (1e-3, 0.8)):
        best = lab.score(lab.train(rate, name="mine"), quality, baseline=0.3, sets={"news": "hr"})
    cli("report", "--html", "page.html")
    browser.get((user.cwd / "page.html").as_uri())

    def texts(selector, parent=browser):
        return [element.text for element in parent.find_elements("css selector", selector)]

    assert texts("h2")[:3] == ["Evaluation", "Training", "Translations"]
    scores, training, worst, changed, *_ = browser.find_elements("tag name", "table")
    assert (
        texts("td:first-child", scores) == ["base", "mine", "mine"] and len(texts("tr:last-child .best", scores)) == 2
    )
    assert texts("td:first-child", training) == ["mine", "mine"]
    assert texts("th", worst)[1:] == [
        "source",
        "reference",
        *(f"mine learning_rate={x}" for x in (0.001, 0.0001)),
        "base",
    ]
    rows, chrf = files.read_json_lines(best.predictions_file), CHRF()
    ranked = sorted(rows, key=lambda row: chrf.sentence_score(row["hypothesis"], [row["reference"]]).score)
    assert texts("td:nth-child(2)", worst) == [row["source"] for row in ranked[:5]]
    most = min(ranked[5:], key=lambda row: chrf.sentence_score(row["hypothesis"], [row["baseline"]]).score)
    assert texts("td:nth-child(2)", changed)[0] == most["source"]

    curves = browser.execute_script(_CURVES)
    assert len(curves) == 4 and len(set(map(tuple, curves))) == len({colour for _, colour in curves}) == 2
    assert browser.execute_script(_TEXT_OUTSIDE_ITS_PLOT) == []
