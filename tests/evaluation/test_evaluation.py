import itertools
import math
import shutil
import signal

import pytest
from safetensors.numpy import load_file, save_file

from support.user import REPO, read_rows, result, wait_until

pytestmark = pytest.mark.slow
HELD_AFTER_TWO_BATCHES = """
import time
from batchyard.evaluation.action import evaluate

def run(spec, context):
    step_done = context.step_done

    def held(step, total):
        step_done(step, total)
        while step == 6 and context.attempt.number == 1 and not context.stop_signal:
            (context.run_dir / "held").touch()
            time.sleep(0.05)

    context.step_done = held
    return evaluate(spec, context)
"""


def test_translations_are_the_same_in_any_batches_on_any_ranks_and_after_a_kill(user, run_here, tiny_model):
    words = ("experiment=mt-eval", f"model.name={tiny_model}", "generation.max_new_tokens=6")
    whole = run_here(*words)
    rows = read_rows(whole / "predictions.jsonl")
    assert [row["source"] for row in rows[:2]] == [
        "My sister is reading an interesting book.",
        "The train is late because of the snow.",
    ]
    assert len({row["hypothesis"] for row in rows}) > 1

    action = user.own_action(HELD_AFTER_TWO_BATCHES, extra="reads: [model, data, prompt]")
    process = user.start(*words, action, "generation.batch_size=3")
    broken = wait_until(lambda: next(user.root.glob("runs/*/held"), None)).parent
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert user.status(broken)["state"] == "interrupted"
    assert "Going on after 6 of 16" in user.run("resume", broken.name, "resources.ranks_per_node=2").stdout
    assert sum(len(row) for path in broken.glob("checkpoints/*") for row in read_rows(path)) == 16
    assert read_rows(broken / "predictions.jsonl") == rows
    assert result(broken) == result(whole)


def test_several_test_sets_in_both_directions_with_few_shots_and_beams(user, run_here, tiny_model):
    user.write("mine.tsv", "en\thr\nGood day.\tDobar dan.\nThank you.\tHvala.\n")
    sets = "data.sources=[{path:mine.tsv,name:mine},{path:'sample:en-hr-test',name:sample}]"
    shots = ("prompt.shots=2", "prompt.examples=sample:en-hr", "generation.max_new_tokens=3", "generation.num_beams=2")
    run = run_here("experiment=mt-eval", f"model.name={tiny_model}", sets, "data.both_directions=true", *shots)
    metrics, rows = result(run), read_rows(run / "predictions.jsonl")
    assert [(part["name"], part["examples"]) for part in metrics["sets"]] == [
        ("mine en-hr", 2),
        ("mine hr-en", 2),
        ("sample en-hr", 16),
        ("sample hr-en", 16),
    ]
    assert metrics["chrf"] == pytest.approx(sum(part["chrf"] for part in metrics["sets"]) / 4)
    assert (rows[1]["source"], rows[1]["reference"], rows[1]["set"]) == ("Dobar dan.", "Good day.", "mine hr-en")
    assert 0 < metrics["cut_short"] <= metrics["examples"] == 36


def test_the_gain_is_against_the_base_models_own_translations(run_here, tiny_model):
    training = ("action=finetuning", f"model.name={tiny_model}", "trainer.max_steps=2", "trainer.learning_rate=0.05")
    trained, short = run_here("experiment=mt-train", *training, "prompt.language=hr"), "generation.max_new_tokens=4"
    gain = run_here("experiment=mt-gain", f"model.name={trained.name}", short)
    base = run_here("experiment=mt-eval", f"model.name={tiny_model}", f"data.path=run:{trained.name}", short)
    rows, expected = read_rows(gain / "predictions.jsonl"), read_rows(base / "predictions.jsonl")
    assert [row["baseline"] for row in rows] == [row["hypothesis"] for row in expected]
    assert any(row["baseline"] != row["hypothesis"] for row in rows)
    assert result(gain)["chrf_difference"] == result(gain)["chrf"] - result(base)["chrf"]

    # A merged copy stands for the run that it was made from: its base model, its prompt and its held-out pairs.
    merged = run_here("action=prepare", f"model.name={trained.name}", "prepare.merge=true")
    assert read_rows(run_here("experiment=mt-gain", f"model.name={merged.name}", short) / "predictions.jsonl") == rows


@pytest.fixture
def translate(tiny_model):
    import transformers

    from batchyard.data_tools.examples import Example
    from batchyard.data_tools.tokenizing import Encoder
    from batchyard.evaluation.translator import Translator
    from batchyard.spec.data import DataSpec, PromptSpec
    from batchyard.spec.model import GenerationSpec

    def run(pairs, **settings):
        translator = Translator(run.model, encoder, GenerationSpec(batch_size=5, **settings))
        return dict(translator.translate(dict(enumerate(Example(*pair) for pair in pairs))))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    encoder = Encoder(tokenizer, PromptSpec(templates=["{input}{output}"]), DataSpec(task="translation"))
    run.model, run.tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), tokenizer
    return run


# Sampling from the one likeliest token is greedy, by way of `generate`.
BY_GENERATE = {"do_sample": True, "top_k": 1}


def test_generate_stops_where_the_fast_path_does(translate):
    import torch

    translate.model.generation_config.eos_token_id = list(range(1, 500, 3))
    pairs = [(translate.tokenizer.decode(range(40 + 9 * index, 45 + 10 * index)), "") for index in range(12)]
    random_state = torch.get_rng_state()
    fast, slow = (translate(pairs, max_new_tokens=6, **more) for more in ({}, BY_GENERATE))
    assert fast == slow
    assert torch.get_rng_state().equal(random_state)
    assert {found.cut_short for found in fast.values()} == {False, True}


@pytest.mark.parametrize("settings", [{}, BY_GENERATE, {"num_beams": 2}])
def test_a_runaway_ends_at_a_limit_that_follows_its_source_and_the_positions(translate, settings):
    import torch

    # The model says "#" for ever, and that is one token.
    only = torch.arange(len(translate.tokenizer)) == translate.tokenizer.convert_tokens_to_ids("#")
    translate.model.lm_head.register_forward_hook(lambda head, inputs, logits: logits + 100 * only)
    translate.model.config.max_position_embeddings = 400
    pairs = [("#" * 2, "#"), ("#" * 80, "#"), ("#", "#" * 40), ("#" * 390, "#"), ("#" * 500, "#")]
    found = translate(pairs, **settings)
    assert [len(found[index].text) for index in range(5)] == [38, 272, 112, 9, 0]
    assert all(translation.cut_short for translation in found.values())
    assert [len(one.text) for _, one in sorted(translate(pairs[:3], **settings).items())] == [38, 272, 112]


def make_it_say(translate, text):
    """After any prompt, the model prefers the text's next token. It knows its place by the passes so far."""
    import torch

    tokenizer, passes = translate.tokenizer, itertools.count()
    said = [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]

    def prefer(head, inputs, logits):
        wanted = torch.arange(logits.shape[-1]) == said[min(next(passes), len(said) - 1)]
        return torch.where(wanted, 100.0, 60.0).expand_as(logits).clone()

    translate.model.lm_head.register_forward_hook(prefer)


@pytest.mark.parametrize(
    ("pair", "said", "kept"),
    [
        (("a", "a"), "x\ny", "x"),
        (("a\nb", "a\nb"), "x\ny", "x\ny"),
        (("a", "a\nb"), "x\n\ny\n\nz", "x\n\ny"),
        (("a\nb\nc", "a"), "x\ny\nz\nz", "x\ny\nz"),
    ],
)
def test_a_translation_has_up_to_as_many_lines_as_its_pair(translate, pair, said, kept):
    make_it_say(translate, said)
    assert translate([pair], **BY_GENERATE) == {0: (kept, False)}


@pytest.mark.parametrize("setting", [{"no_repeat_ngram_size": 2}, {"repetition_penalty": 2}])
def test_only_what_the_output_repeats_is_a_repeat(translate, setting):
    make_it_say(translate, "#$%#$")
    text = translate([("#$%", "")], **setting)[0].text
    assert text.startswith("#$%") and text != "#$%#$"


def test_a_model_that_overflows_is_not_scored(cli, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "large")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] *= 1e6
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    done = cli("experiment=mt-eval", f"model.name={model}", "model.precision=fp16", status=1)
    assert "outputs are not finite in torch.float16" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("word", "named"), [("model.precision=fp32", "model.quantization=8bit"), ("generation.num_beams=4", "batch_size")]
)
def test_what_no_gpu_holds_is_refused_before_the_queue_with_a_setting_that_fits(cli, word, named):
    words = ("experiment=mt-eval", "model.name=sample:llama-2-7b", "model.random_weights=true", "dry_run=true", word)
    site = ("cluster=leonardo", "cluster.account=a", "cluster.node.gpu_memory_gb=16")
    setting = cli(*words, *site, status=2).stderr.partition(" With ")[2].partition(" it needs")[0]
    assert named in setting
    assert "[memory]" not in cli(*words, *site, *setting.split(), status=2).stderr


def test_perplexity_and_bits_per_byte(user, run_here, tiny_model):
    import torch
    import transformers

    lines = (REPO / "data_tools/samples/hr-text.txt").read_text().splitlines()[:2]
    text = user.write("text.txt", "".join(line + "\n" for line in lines))
    metrics = result(run_here("experiment=text-eval", f"model.name={tiny_model}", f"data.path={text}"))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    ids = torch.tensor([[token for line in lines for token in (*tokenizer(line).input_ids, tokenizer.eos_token_id)]])
    labels = ids.masked_fill(ids == tokenizer.bos_token_id, -100)
    loss = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)(ids, labels=labels).loss.item()
    assert (metrics["tokens"], metrics["bytes"]) == (ids.numel() - 2, text.stat().st_size)
    assert metrics["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert metrics["bits_per_byte"] == pytest.approx(
        loss * metrics["tokens"] / math.log(2) / metrics["bytes"], rel=1e-5
    )
