"""COMET and its kin. What needs their environment is among the slowest."""

import json
import shutil
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import corpora, judges
from support.user import read_rows, result

SOURCES, REFERENCES = zip(*corpora.sample_pairs()[:40], strict=True)
OURS = ["", *(" ".join(sentence.split()[1:]) for sentence in REFERENCES[1:])]


@pytest.fixture(autouse=True)
def _own_cache(user, side_cache):
    user.env["XDG_CACHE_HOME"] = str(side_cache)


@pytest.fixture
def texts(user):
    for name, lines in {"src": SOURCES, "ref": REFERENCES, "ours": OURS, "other": REFERENCES[::-1]}.items():
        user.write(name, "".join(f"{line}\r\n" for line in lines))


@pytest.fixture
def unloadable(user):
    """Write a checkpoint that passes the checks, with its encoder inside it."""

    def write(name, **settings):
        for file, content in judges.checkpoint_files(encoder="/where/it/was/trained/encoder", **settings).items():
            user.write(f"{name}/{file}", content.decode())
        for file in ("config.json", "tokenizer.json"):
            user.write(f"{name}/encoder/{file}", "{}")
        return user.cwd / name

    return write


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ours ref --metrics comet", "comet: needs the sources. Add --source FILE"),
        ("ours --source src", "A REFERENCE file is required for bleu"),
        ("ours --source src --metrics comet --metric-model good", "good: needs references"),
        ("ours ref --source src --metric-model good", "names none of the metrics"),
        ("ours ref --source src --metrics comet,xcomet --metric-model good", "Write it as comet=CHECKPOINT"),
        ("ours ref --source src --metrics comet --metric-model ./absent", "no such file or folder"),
        ("ours ref --source src --metrics comet --metric-model good/encoder", "has no readable hparams.yaml"),
        ("ours ref --source src --metrics comet --metric-model cut", "is damaged"),
        ("ours ref --source src --metrics comet --metric-model bare", "its encoder /where/it/was/trained/encoder is"),
    ],
)
def test_score_refuses(cli, texts, unloadable, line, message):
    unloadable("good")
    (unloadable("cut") / "checkpoints/model.ckpt").write_text("PK")
    shutil.rmtree(unloadable("bare") / "encoder")
    assert message in cli("score", *line.split(), status=2).stderr


@pytest.mark.slow
def test_gated_weights_are_refused_before_the_queue_and_before_staging(user, tiny_model):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        user.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        user.env["HF_HOME"] = str(user.cwd / "hub")
        words = ("experiment=mt-eval", f"model.name={tiny_model}", "metrics=[cometkiwi]")
        said = [user.run(*line, status=2).stderr for line in (words, ("stage", *words, "cluster=slurm"))]
        hub.shutdown()
    assert all("Unbabel/wmt22-cometkiwi-da is gated. Ask for access" in one for one in said)
    assert not (user.root / "runs").exists()


@pytest.mark.slow
def test_a_checkpoint_counts_by_its_content_and_says_what_it_needs(user, cli, dry_run, tiny_model, unloadable):
    def id_with(checkpoint):
        words = ("experiment=mt-eval", f"model.name={tiny_model}", "metrics=[comet]")
        return dry_run(*words, f"metric_models.comet={checkpoint}")[0]["id"]

    first = id_with(unloadable("a"))
    assert id_with(unloadable("b") / "checkpoints/model.ckpt") == first
    assert id_with(unloadable("free", kind="referenceless_regression_metric")) != first

    user.write("sources.txt", "Good day.\n")
    words = ("action=generation", f"model.name={tiny_model}", "data.path=sources.txt", "dry_run=true")
    assert "needs references" in cli(*words, "metrics=[cometkiwi]", "metric_models.cometkiwi=a", status=2).stderr
    cli(*words, "metrics=[comet]", "metric_models.comet=free")
    assert "has no effect, as metrics lacks comet" in cli(*words, "metric_models.comet=a").stderr
    assert "Did you mean comet?" in cli(*words, "metric_models.comit=a", status=2).stderr


@pytest.mark.slow
@pytest.mark.slowest
@pytest.mark.parametrize(
    ("metric", "references"), [("comet", "ref"), ("cometkiwi", ""), ("xcomet", "ref"), ("xcomet", "")]
)
def test_scores_equal_comet_scores(cli, user, texts, comet_python, tiny_comet, metric, references):
    words = f"score ours {references} --source src --metrics {metric} --metric-model {tiny_comet / metric} --json"
    ours = json.loads(cli(*words.split(), "--baseline", "other").stdout)
    theirs = judges.comet_score(comet_python, tiny_comet / metric, user.cwd, SOURCES, OURS, references and REFERENCES)
    assert statistics.stdev(theirs) > 0.001
    assert ours[metric] == pytest.approx(statistics.fmean(theirs), abs=1e-6)
    assert ours[f"{metric}_low"] < ours[metric] < ours[f"{metric}_high"]
    assert ours[f"{metric}_difference"] and 0 < ours[f"{metric}_p"] <= 1
    assert f"|inputs:src{'+ref' * bool(references)}|fp16|comet:2.2." in ours[f"{metric}_signature"]
    assert str(tiny_comet) not in ours[f"{metric}_signature"]


@pytest.mark.slow
@pytest.mark.slowest
@pytest.mark.timeout(1800)
def test_training_evaluation_compare_and_generation_score_by_it(user, comet_python, tiny_comet, tiny_model):
    model, short = f"model.name={tiny_model}", ("generation.max_new_tokens=5", "resources.ranks_per_node=2")
    comet = ("metrics=[comet]", f"metric_models.comet={tiny_comet}/comet", *short)
    training = ("trainer.max_steps=2", "trainer.learning_rate=0.01", "trainer.eval_translations=4")
    tuned = user.submit("experiment=mt-train", model, *training, *comet)
    assert result(tuned)["eval_comet"] != result(tuned)["eval_comet_before"]

    test = ("experiment=mt-eval", "data.path=sample:en-hr-test", *comet)
    gain, base = (
        user.submit(*test, f"model.name={tuned.name}", f"baseline.name={tiny_model}"),
        user.submit(*test, model),
    )
    assert result(gain)["comet_baseline"] == result(base)["comet"]
    (compared,) = user.json("compare", base.name, gain.name)
    assert all(compared[name] == value for name, value in result(gain).items() if name.startswith("comet"))

    user.write("sources.txt", "\n".join(SOURCES[:8]))
    kiwi = ("metrics=[cometkiwi]", f"metric_models.cometkiwi={tiny_comet}/cometkiwi", *short)
    samples = ("generation.num_return_sequences=2", "generation.do_sample=true", "data.path=sources.txt")
    rows = read_rows(user.submit("action=generation", model, *samples, *kiwi) / "generations.jsonl")
    sources, outputs = zip(
        *((row["source"], " ".join(one.splitlines())) for row in rows for one in row["outputs"]), strict=True
    )
    theirs = judges.comet_score(comet_python, tiny_comet / "cometkiwi", user.cwd, sources, outputs)
    # Its batches are others, and it computes in 16 bits.
    assert [score for row in rows for score in row["scores"]["cometkiwi"]] == pytest.approx(theirs, abs=2e-3)


@pytest.mark.slow
@pytest.mark.slowest
def test_weights_that_do_not_load_are_explained(cli, texts, comet_python, unloadable):
    words = f"score ours ref --source src --metrics comet --metric-model {unloadable('empty')}"
    said = cli(*words.split(), status=2).stderr
    assert "Error in loading" in said.splitlines()[-1] and "Traceback" not in said
