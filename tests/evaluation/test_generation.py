"""`action=generation` and `translate`."""

import io
import json
import shutil
import signal

import pytest

from batchyard.data_tools.corpus import Corpus
from batchyard.spec.data import DataSpec

from support.records import write_run
from support.user import read_rows, result, wait_until

SAMPLES = ("generation.num_return_sequences=3", "generation.do_sample=true", "generation.max_new_tokens=5")
HELD = """
import time
from batchyard.evaluation.generation.action import generate

def run(spec, context):
    step_done = context.step_done

    def held(step, total):
        step_done(step, total)
        while step == 6 and context.attempt.number == 1:
            (context.run_dir / "held").touch()
            time.sleep(0.05)

    context.step_done = held
    return generate(spec, context)
"""


def read(path, **data):
    return list(Corpus(DataSpec(path=str(path), **data), "", split=False))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "English, I think\n\nText\tor not\n", [("English, I think", ""), ("Text\tor not", "")]),
        ("a.tsv", "en\thr\nYes\tDa\nNo\t\n", [("Yes", "Da"), ("No", "")]),
        ("a.csv", "id,text\n1,Yes\n", [("Yes", "")]),
        ("a.jsonl", '{"prompt": "2+2="}\n{"prompt": "1+1=", "completion": "2"}', [("2+2=", ""), ("1+1=", "2")]),
        ("a.jsonl", '{"messages": [{"from": "human", "value": "Hi"}]}', [("Hi", "")]),
    ],
)
def test_sources_need_no_target(user, name, text, expected):
    assert [(one.source, one.target) for one in read(user.write(name, text), optional_target=True)] == expected


def test_a_run_is_read_as_its_best_outputs_in_either_direction(user):
    row = {"source": "Yes", "reference": None, "outputs": ["a", "b", "c", ""], "source_lang": "en", "target_lang": "hr"}
    scores = [{}, {"chrf": [1, 2, 3, 4], "ter": [0, 1, 2, 3]}, {"ter": [3, 1, 2, 0]}]
    rows = [row | {"scores": own} for own in scores] + [row | {"scores": scores[1], "cut_short": [0, 0, 1, 0]}]
    path = user.write("generations.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(one.source, one.target) for one in read(path)] == [("Yes", best) for best in "acbb"]
    assert read(path, source_lang="hr", target_lang="en")[0][:2] == ("a", "Yes")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("action=generation data.path=a.txt metrics=[chrf]", "needs references, and 3 of the 3 sources have none"),
        ("action=generation generation.num_return_sequences=2", "Set generation.num_beams=2, or sample"),
        ("action=generation data.path=a.txt prompt.shots=1", "has no targets"),
        ("experiment=mt-eval generation.num_return_sequences=2", "Use action=generation"),
        ("experiment=mt-train data.optional_target=true", "can be neither learned"),
    ],
)
def test_mistakes_are_refused(user, cli, tiny_model, words, said):
    user.write("a.txt", "One.\nTwo.\nThree.\n")
    assert said in cli(*words.split(), f"model.name={tiny_model}", "dry_run=true", status=2).stderr


@pytest.mark.slow
def test_each_output_is_scored_and_the_best_are_trained_on(cli, run_here, tiny_model):
    from sacrebleu import sentence_chrf

    model = f"model.name={tiny_model}"
    run = run_here("action=generation", model, "data.path=sample:en-hr-test", *SAMPLES, "metrics=[chrf,bleu]")
    rows = read_rows(run / "generations.jsonl")
    for row in rows:
        assert len(set(row["outputs"])) > 1
        assert row["scores"]["chrf"] == [sentence_chrf(one, [row["reference"]]).score for one in row["outputs"]]
    assert result(run)["chrf_best"] == pytest.approx(sum(max(row["scores"]["chrf"]) for row in rows) / 16)
    words = ("experiment=mt-train", model, f"data.path=run:{run.name}", "data.validation=0", "--limit", 0, "--json")
    learned = json.loads(cli("preview", *words).stdout)
    assert len(learned) == 16 and all(one["target"] in row["outputs"] for one, row in zip(learned, rows, strict=True))


@pytest.mark.slowest
def test_samples_are_the_same_after_a_kill_and_on_other_ranks(user, run_here, tiny_model):
    words = ("action=generation", f"model.name={tiny_model}", "data.path=sample:en-hr-test", *SAMPLES)
    words += ("generation.batch_size=3", "metrics=[chrf]")
    whole = run_here(*words)
    user.write("held.py", HELD)
    process = user.start(*words, "action.run=held:run")
    broken = wait_until(lambda: next(user.root.glob("runs/*/held"), None)).parent
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert "Going on after 6 of 32" in user.run("resume", broken.name, "resources.ranks_per_node=2").stdout
    assert read_rows(broken / "generations.jsonl") == read_rows(whole / "generations.jsonl")


@pytest.mark.slowest
def test_a_conversation_gets_replies_from_its_beams(user, run_here, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    (model / "chat_template.jinja").write_text(template)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    data = user.write("asks.jsonl", json.dumps({"messages": turns}))
    words = ("generation.num_beams=3", "generation.num_return_sequences=2", "generation.max_new_tokens=4")
    run = run_here("action=generation", f"model.name={model}", f"data.path={data}", *words)
    (row,) = read_rows(run / "generations.jsonl")
    assert (row["messages"], row["reference"], len(set(row["outputs"]))) == (turns, None, 2)
    (example,) = read(run / "generations.jsonl")
    assert example.messages[-2:] == (("user", "Hello"), ("assistant", row["outputs"][0]))


@pytest.mark.slow
def test_translate_prints_a_line_for_each_with_the_runs_own_prompt(user, cli, run_here, monkeypatch, tiny_model):
    short, backward = "generation.max_new_tokens=4", ("data.source_lang=hr", "data.target_lang=en")
    trained = run_here(
        "experiment=mt-train", f"model.name={tiny_model}", "trainer.max_steps=1", "prompt.language=hr", *backward
    )
    rows = read_rows(run_here("experiment=mt-eval", f"model.name={trained.name}", short) / "predictions.jsonl")
    text = "\n" + "".join(f"{row['source']}\n \n" for row in rows)
    printed = cli("translate", trained.name, user.write("my, file.tsv", text), short, "generation.batch_size=2").stdout
    assert printed.count("\n") == text.count("\n") and len(set(printed.split("\n"))) > 2
    # Control characters are printed as spaces.
    pairs = zip(printed.split("\n")[1::2], rows, strict=False)
    assert all(line == row["hypothesis"] for line, row in pairs if row["hypothesis"].isprintable())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert cli("translate", trained.name, "-", short).stdout == printed
    assert "cannot be read" in cli("translate", trained.name, "gone.txt", status=2).stderr
    assert "submit action=generation" in cli("translate", trained.name, "-", "cluster=lumi", status=2).stderr


@pytest.mark.slow
def test_a_model_of_both_directions_translates_plain_text_in_its_first(user, planned, dry_run, tiny_model):
    (spec,) = planned("experiment=mt-train", f"model.name={tiny_model}", "data.both_directions=true")
    shutil.copytree(tiny_model, (run := write_run(user, "both", spec)).model_dir)
    assert dry_run("action=generation", f"model.name={run.id}", f"data.path={user.write('test.en', 'Good day.')}")


@pytest.mark.slow
@pytest.mark.parametrize("words", ["action=generation", "experiment=mt-eval"])
def test_shots_that_cannot_be_drawn_are_refused(user, cli, tiny_model, words):
    for split in ("dev", "devtest"):
        user.write(f"flores/{split}.tsv", "en\thr\n" + "".join(f"Day {n} {split}.\tDan {n}.\n" for n in range(9)))
    job = (words, f"model.name={tiny_model}", "data.path=flores", "prompt.shots=2", "dry_run=true")
    assert "no training pairs to draw them from" in cli(*job, status=2).stderr
    cli(*job, "prompt.examples=flores/dev.tsv")
