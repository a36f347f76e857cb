"""Preference files and generation runs are read as pairs, and mistakes in them are refused before the queue."""

import json
from unittest import mock

import pytest

from batchyard.data_tools.survey import Summary, survey
from batchyard.data_tools.token_files import _as_record
from batchyard.launch.plan.resumption import plan_resumption
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.preference.checks import _check_awaited, _check_references

from support.reading import corpus_of, write
from support.records import write_run
from support.toys import by_name

ASK, GOOD, BAD = "Say yes.", "Da.", "Ne."


def user_turn(text=ASK):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def corpus(tmp_path, *records, preferences=None, **keys):
    path = write(tmp_path / "pairs.jsonl", "\n".join(map(json.dumps, records)))
    return corpus_of(path=path, preferences=preferences or {}, **keys)


def triples(found):
    return [(one.source, one.target, one.rejected.target) for one in found]


PLAIN = {"chosen": GOOD, "rejected": BAD}
TURNS = {"chosen": [reply(GOOD)], "rejected": [reply(BAD)]}
WHOLE = {"chosen": [user_turn(), reply(GOOD)], "rejected": [user_turn(), reply(BAD)]}
LAYOUTS = {
    "plain": ("completion", {"prompt": ASK, **PLAIN}),
    "translation": ("translation", {"English": ASK, **PLAIN}),
    "turns": ("chat", {"prompt": [user_turn()], **TURNS}),
    "turns and texts": ("chat", {"prompt": [user_turn()], **PLAIN}),
    "text and turns": ("chat", {"prompt": ASK, **TURNS}),
    "whole": ("chat", WHOLE),
    "whole beside its prompt": ("chat", {"prompt": [user_turn()], **WHOLE}),
    "UltraFeedback": ("chat", {"prompt": ASK, "messages": WHOLE["chosen"], "score_chosen": 9, **WHOLE}),
    "Orca": ("chat", {"system": "", "question": ASK, **PLAIN}),
    "Alpaca": ("chat", {"source": "a forum", "instruction": ASK, "input": "", **PLAIN}),
    "ShareGPT": ("chat", {"conversations": [{"from": "human", "value": ASK}], "chosen": {"from": "gpt", "value": GOOD}, "rejected": {"from": "gpt", "value": BAD}}),
    "OpenAI": ("chat", {"input": {"messages": [user_turn()]}, "preferred_output": [reply(GOOD)], "non_preferred_output": [reply(BAD)]}),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_pair_and_is_read_back_when_held_out(tmp_path, name):
    task, record = LAYOUTS[name]
    read = corpus(tmp_path, record)
    (pair,) = read
    assert (read.data.task, triples([pair])) == (task, [(ASK, GOOD, BAD)])
    assert len(pair.messages) == len(pair.rejected.messages) == 2 * (task == "chat")
    assert list(corpus(tmp_path, _as_record(pair, read.mixture))) == [pair]


def test_two_texts_that_hold_their_prompt_are_split_at_a_word(tmp_path):
    record = {"chosen": "Human: Count.\n\nAssistant: three", "rejected": "Human: Count.\n\nAssistant: thirty"}
    assert triples(corpus(tmp_path, record)) == [("Human: Count.\n\nAssistant:", " three", " thirty")]


def test_columns_can_be_named_in_a_table(tmp_path):
    path = write(tmp_path / "a.csv", f"bad,ask,good\n{BAD},{ASK},{GOOD}\n")
    assert triples(corpus_of(path=path, preferences={}, columns=["ask", "good", "bad"])) == [(ASK, GOOD, BAD)]


def test_only_the_last_reply_is_learned_and_what_is_no_pair_is_counted(tmp_path):
    history = [user_turn("Hi"), reply("Hello") | {"weight": 1}]
    read = corpus(
        tmp_path,
        {name: history + turns for name, turns in WHOLE.items()},
        WHOLE | {"chosen": history + WHOLE["chosen"]},
        WHOLE | {"rejected": WHOLE["chosen"]},
        WHOLE | {"rejected": [user_turn(), reply("")]},
    )
    (pair,) = read
    assert [turn.get("weight") for turn in pair.rejected.conversation()[0]] == [None, 0, None, None]
    reasons = ("whose conversations differ before the last reply", "whose two replies are the same")
    assert read.dropped == dict.fromkeys((*reasons, "with an empty side"), 1)


def test_conversations_that_differ_only_in_an_earlier_call_are_no_pair(tmp_path):
    def after_call(city, text):
        call = reply("") | {"tool_calls": [{"name": "weather", "arguments": {"city": city}}]}
        return [user_turn(), call, {"role": "tool", "content": "Sunny"}, reply(text)]

    records = [{"chosen": after_call("Split", GOOD), "rejected": after_call(city, BAD)} for city in ("Split", "Pula")]
    read = corpus(tmp_path, *records)
    assert (len(list(read)), read.dropped) == (1, {"whose conversations differ before the last reply": 1})


ROW = {
    "source": "Yes",
    "reference": "ref",
    "outputs": ["mid", "cut", "best", "worst", ""],
    "scores": {"chrf": [5, 9, 7, 2, 0], "ter": [1, 9, 5, 5, 99]},
    "reference_scores": {"chrf": 100, "ter": 3},
    "cut_short": [False, True, False, False, False],
    "source_lang": "en",
    "target_lang": "hr",
}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, ("best", "worst")),
        ({"metric": "ter"}, ("mid", "cut")),
        ({"with_reference": True}, ("ref", "worst")),
        ({"with_reference": True, "metric": "ter"}, ("mid", "cut")),
        ({"min_margin": 5}, ("best", "worst")),
    ],
)
def test_a_generation_run_gives_its_best_against_its_worst(tmp_path, asked, expected):
    (pair,) = corpus(tmp_path, ROW, preferences=asked)
    assert (pair.target, pair.rejected.target, pair.reference) == (*expected, "ref")


def test_close_scores_and_other_languages_give_no_pair(tmp_path):
    close, tied = (ROW | {"scores": {"chrf": scores}} for scores in ([5, 5, 6, 5, 5], [5] * 5))
    rows = (ROW, close, tied, ROW | {"source_lang": "hr", "target_lang": "en"})
    read = corpus(tmp_path, *rows, preferences={"min_margin": 2})
    assert len(list(read)) == 1 and list(read.dropped.values()) == [1, 1, 1]
    both = corpus(tmp_path, *rows, preferences={"min_margin": 2}, both_directions=True)
    assert [one.backward for one in both] == [False, True]


@pytest.mark.parametrize(
    ("record", "asked", "said"),
    [
        (ROW, {"metric": "bleu"}, "Set data.preferences.metric to chrf or ter"),
        (ROW | {"scores": {}}, {}, "Generate with metrics"),
        (ROW | {"scores": {"chrf": [1]}}, {}, "does not have a score for each output"),
        (ROW | {"scores": [5, 9, 7, 2, 0]}, {}, "is no generation run's row"),
        (ROW | {"outputs": [{"text": "a"}] * 5}, {}, "is no generation run's row"),
        (ROW | {"reference_scores": None}, {"with_reference": True}, "its reference cannot be ranked"),
        (ROW | {"outputs": ["a"], "scores": {"chrf": [1]}, "cut_short": [0]}, {}, "a pair needs two"),
        ({"query": ASK, "chosen": "Dobro jutro", "rejected": "Dobra večer"}, {}, "has no prompt"),
        ({"prompt": ASK, "completion": GOOD}, {}, "needs text under prompt and chosen and rejected"),
    ],
)
def test_what_gives_no_pairs_is_refused(tmp_path, record, asked, said):
    with pytest.raises(RunError, match=said):
        list(corpus(tmp_path, record, preferences=asked))


def test_a_prompts_pairs_are_held_out_together_and_are_no_duplicates(tmp_path):
    records = [{"en": f"Sentence {n}.", "chosen": f"Good {n}", "rejected": bad} for n in range(10) for bad in "ab"]
    found = list(corpus(tmp_path, *records, validation=0.2, deduplicate=True))
    held, trained = ({one.source for one in found if one.held_out is kind} for kind in (True, False))
    assert (len(found), len(held), len(trained)) == (20, 2, 8)


def test_a_held_out_reference_is_not_trained_on_as_the_other_directions_source(tmp_path):
    rows = [
        ROW
        | {"source": f"{one} {n}", "reference": f"{other} {n}", "source_lang": one, "target_lang": other}
        | {"outputs": [f"{other} {n}, take {take}" for take in range(5)]}
        for n in range(20)
        for one, other in (("en", "hr"), ("hr", "en"))
    ]
    found = list(corpus(tmp_path, *rows, validation=0.2, both_directions=True))
    references = {one.reference for one in found if one.held_out}
    assert len(references) == 8 and references.isdisjoint(one.source for one in found if not one.held_out)


def test_a_remembered_survey_keeps_the_rejected_replies(tmp_path):
    summary = survey(corpus(tmp_path, WHOLE).data, "", 2, split=True, large=False)
    assert Summary.from_json(json.loads(json.dumps(summary.as_json()))) == summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("preference.loss_type=sigmod", "sigmoid"),
        ("preference.loss_type=aot", "would change with the number of GPUs"),
        ("preference.loss_type=simpo", "is no loss of DPO"),
        ("preference.cpo_alpha=0", "has no effect without preference.method=cpo"),
        ("preference.label_smoothing=0.1", "has no effect without the loss_type"),
        ("preference.loss_weights=[1,2]", "one weight for each"),
        ("peft=lora peft.lora_dropout=0.1", "preference.disable_dropout=false"),
        ("data.path=sample:en-hr", "needs text under prompt and chosen and rejected"),
        ("trainer.eval_translations=2", "needs references"),
        ("then=mt-eval", "have no references to score against"),
        ("trainer.cooldown_steps=2", "cooldown_steps"),
        ("data.max_length=20", "leaves none to train on"),
        ("action=training data.path=sample:en-hr-preferences data.preferences.min_margin=1", "Use action=preference"),
    ],
)
def test_mistakes_are_refused_before_the_queue(cli, tiny_model, words, said):
    action = ["action=preference"] * ("action=" not in words)
    assert said in cli(*action, *words.split(), f"model.name={tiny_model}", "dry_run=true", status=2).stderr


@pytest.mark.slow
def test_preview_shows_both_replies(cli, tiny_model):
    shown = cli("preview", "action=preference", f"model.name={tiny_model}", "--limit", 1).stdout
    assert "prefers ' Dobro jutro, kako si spavao?</s>'" in shown and "rejects ' Dobra večer" in shown


CHAIN = """
pipeline:
  tune: {experiment: mt-train}
  generate:
    action: generation
    model: {name: "from:tune"}
    metrics: [chrf]
    generation: {do_sample: true, num_return_sequences: 2}
  prefer: {action: preference, model: {name: "from:tune"}, data: {path: "from:generate"}}
"""


@pytest.fixture
def chain(user, tiny_model):
    user.write("conf/experiment/chain.yaml", CHAIN)
    return "experiment=chain", f"model.name={tiny_model}"


@pytest.mark.parametrize("recipe", ["mt-recipe", "mt-recipe-8b"])
def test_a_margin_beyond_the_metrics_range_is_refused(planned, tiny_model, recipe):
    def problems(*words, metric):
        specs = planned(f"experiment={recipe}", f"model.name={tiny_model}", "cluster.account=a", *words)
        generate, prefer = (PlannedSpec.model_validate(by_name(specs)[name][0]) for name in ("generate", "prefer"))
        assert prefer.data.preferences.with_reference
        return [one.reason for one in _check_awaited(prefer, generate.model_copy(update={"metrics": [metric]}))]

    assert problems(metric="chrf") == []
    assert problems(metric="cometkiwi") == ["would leave no pairs, as cometkiwi scores from 0 to 1"]
    assert problems("pipeline.prefer.data.preferences.min_margin=0.01", metric="cometkiwi") == []


@pytest.mark.parametrize(
    ("swept", "key"),
    [
        ("prefer.preference.beta=0.1,0.5", "preference.beta"),
        ("prefer.preference.method=dpo,cpo", "preference.method"),
        ("tune.trainer.seed=1,2", "model.name"),
        ("prefer.trainer.seed=1,2", None),
    ],
)
def test_best_does_not_choose_between_different_losses(cli, chain, swept, key):
    last = ("pipeline.last.experiment=mt-train", "pipeline.last.model.name=best:prefer")
    said = cli(*chain, *last, f"pipeline.{swept}", "--cfg", "job", status=2 if key else 0).stderr
    assert not key or (f"differ in {key}, so their losses" in said and "chrf" in said)


PROMPTS = {"prompt": ASK, "completion": GOOD}
TALK = {"messages": [user_turn(), reply(GOOD)]}


@pytest.mark.parametrize(
    ("record", "words", "expected"),
    [
        (PROMPTS, "generate.prompt.chat_template=true generate.prompt.system=Hi", (True, "Hi")),
        (PROMPTS, "tune.prompt.chat_template=true", (True, None)),
        (
            PROMPTS,
            "tune.prompt.chat_template=true tune.prompt.system=Hi prefer.prompt.chat_template=false",
            (False, None),
        ),
        (PROMPTS, "", (False, None)),
        (TALK, "generate.prompt.system=Hi", (False, "Hi")),
        (TALK, "tune.prompt.system=Hi", (False, "Hi")),
    ],
)
def test_pairs_are_learned_in_the_turns_that_they_were_written_in(user, planned, chain, record, words, expected):
    path = user.write("a.jsonl", json.dumps(record))
    data = ("tune.data.task=auto", f"tune.data.path={path}", f"generate.data.path={path}")
    (prefer,) = by_name(planned(*chain, *(f"pipeline.{word}" for word in (*data, *words.split()))))["prefer"]
    assert (prefer["prompt"]["chat_template"], prefer["prompt"]["system"]) == expected


def test_shots_that_a_pipeline_shares_are_those_of_its_first_run(planned, chain):
    tune, generate, prefer = (spec["prompt"]["shot_pairs"] for spec in planned(*chain, "prompt.shots=2"))
    assert len(tune) == 2 and tune == generate == prefer


def test_a_run_that_began_without_its_shots_resumes_without_them(user, planned, tiny_model):
    (spec,) = planned("experiment=mt-eval", f"model.name={tiny_model}")
    run = write_run(user, "test", spec | {"prompt": spec["prompt"] | {"shots": 2}}, failure="stopped")
    assert plan_resumption([run], []).runs[0].spec.prompt.shot_pairs is None


@pytest.mark.parametrize(
    ("first", "task"),
    [("source", "translation"), ("en", "translation"), ("English", "translation"), ("prompt", "completion")],
)
def test_the_first_named_column_tells_the_task(tmp_path, first, task):
    read = corpus(tmp_path, {first: ASK, "good": GOOD, "bad": BAD}, columns=[first, "good", "bad"])
    assert (read.data.task, triples(read)) == (task, [(ASK, GOOD, BAD)])


def test_a_translator_needs_the_task_of_columns_that_do_not_tell_it(user, cli, planned, chain):
    path = user.write("a.tsv", f"{ASK}\t{GOOD}\t{BAD}\n")
    words = (*chain, f"pipeline.prefer.data.path={path}", "pipeline.prefer.data.columns=[1,2,3]")
    assert "data.task=translation" in cli(*words, "dry_run=true", status=2).stderr
    specs = by_name(planned(*words, "pipeline.prefer.data.task=translation"))
    assert specs["prefer"][0]["prompt"] == specs["tune"][0]["prompt"]


def test_translations_are_refused_where_the_generation_run_will_have_no_references(user, planned, chain):
    def problems(content):
        path = user.write(f"{len(content)}.tsv", content)
        _, generate, prefer = map(PlannedSpec.model_validate, planned(*chain, f"pipeline.generate.data.path={path}"))
        prefer = prefer.model_copy(update={"awaited": {prefer.data.path.removeprefix("run:"): generate}})
        return [problem.reason for problem in _check_references(prefer)]

    assert problems(f"en\n{ASK}\n") == ["needs references, and the held-out pairs have none"]
    assert problems(f"en\thr\n{ASK}\t{GOOD}\n") == []


@pytest.mark.slow
def test_a_validation_with_nothing_to_translate_says_so():
    from batchyard.training.validation import Validator

    validator = Validator(mock.MagicMock())
    validator._pairs, validator.losses = [], lambda model: {"eval_loss": 1.0}
    with pytest.raises(RunError, match="needs held-out translations with references"):
        validator.record_baseline()
