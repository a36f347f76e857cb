"""Each mistake exits 2 with its cause and its fix, and leaves nothing behind."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.tiny_model import write_tiny_model

pytestmark = pytest.mark.slow

TRAIN = "experiment=mt-train model.name=tiny"
LEONARDO = "cluster=leonardo cluster.account=a dry_run=true"
MN5 = "cluster=marenostrum5 cluster.account=a dry_run=true"
ECHO = "action=command command.line=true"
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "vocab_size": 128256,
}

MISTAKES = {
    "experiment=mt-trian": "Did you mean mt-train?",
    "acton=training": "Did you mean action?",
    "trainer.seed=1": "action: is required",
    "stauts": "Did you mean status?",
    "--model x": "No such option: --model",
    f"{TRAIN} oops": "'oops' is not KEY=VALUE",
    f"{TRAIN} deepspeed=zero4": "Did you mean zero",
    f"{TRAIN} model=Qwen/Qwen3-8B": "Did you mean model.name=Qwen/Qwen3-8B?",
    f"{TRAIN} trainer.learnig_rate=1": "Did you mean trainer.learning_rate?",
    f"{TRAIN} trainer.lr=1": "Did you mean trainer.learning_rate?",
    f"{TRAIN} learning_rate=1": "Did you mean trainer.learning_rate?",
    f"{TRAIN} traner.seed=1": "Did you mean trainer.seed?",
    f"{TRAIN} trainer.learning_rate=fast": "trainer.learning_rate=fast: must be a valid number",
    f"{TRAIN} trainer.learning_rate=-1": "greater than or equal to 0",
    f"{TRAIN} trainer.max_steps=2.5": "trainer.max_steps=2.5: must be a valid integer",
    f"{TRAIN} trainer.seed=true": "trainer.seed=True: must be a number",
    f"{TRAIN} trainer=fast": "is a section",
    f"{TRAIN} model.precision=bfl6": "Did you mean bf16?",
    f"{TRAIN} trainer.lr_scheduler_type=cosin": "Did you mean cosine?",
    f"{TRAIN} metrics=[blue]": "Did you mean bleu?",
    f"{TRAIN} resources.time=soon": "Write it like 90m",
    f"{TRAIN} trainer.evaluation_strategy=steps": "Use trainer.eval_strategy",
    f"{TRAIN} trainer.warmup_ratio=0.1": "Use trainer.warmup_steps",
    f"{TRAIN} trainer.packing=true": "would change which examples make a step",
    f"{TRAIN} trainer.bf16=true": "use model.precision",
    f"{TRAIN} trainer.global_batch_size=1 resources.ranks_per_node=2": "gives 1 of the 2 ranks no example",
    f"{TRAIN} trainer.gradient_accumulation_steps=3 trainer.per_device_train_batch_size=8": "is 24, but trainer.global_batch_size is 16",
    f"{TRAIN} trainer.eval_steps=5 data.validation=0": "nothing to validate on",
    f"{TRAIN} trainer.save_steps=2.5": "whole number of steps",
    f"{TRAIN} peft=qlora deepspeed=zero3": "ZeRO-3 cannot partition 4-bit weights",
    f"{TRAIN} peft.r=4": "has no effect without LoRA",
    f"{TRAIN} peft=lora peft.target_modules=[q_proj,c_attn]": "c_attn: the model has no such module. It has: down_proj",
    f"{TRAIN} peft=lora peft.target_modules=q_proj": "Write it as a list: [q_proj,...]",
    f"{TRAIN} peft=lora peft.modules_to_save=[norm,mlp,embed_token]": "embed_token: the model has no such module",
    f"{TRAIN} trainer.lr_scheduler_kwargs.min_lr_rate=0.1": "the cosine schedule has no such option. It is for cosine_with_min_lr",
    f"{TRAIN} trainer.max_steps=100 trainer.lr_scheduler_type=warmup_stable_decay trainer.lr_scheduler_kwargs.num_decay_steps=91": "100 steps, of which 10 warm up",
    f"{TRAIN} trainer.lr_scheduler_kwargs.num_cycles=null": "must be a number",
    f"{TRAIN} trainer.tf32=true resources.gpus_per_node=0": "tf32=true: needs a GPU",
    f"{TRAIN} model.precision=fp16 resources.gpus_per_node=0": "fp16 needs a GPU",
    f"{TRAIN} {LEONARDO} cluster.node.bf16=false model.precision=bf16": "has no bf16",
    f"{TRAIN} deepspeed=absent.json": "cannot be read",
    f"{TRAIN} deepspeed=broken.json": "is not valid JSON",
    f"{TRAIN} deepspeed=batch.json": "train_batch_size=64: disagrees with trainer.global_batch_size",
    f"{TRAIN} deepspeed=zero1 +deepspeed.config.scheduler.type=WarmupLR": "would replace trainer.lr_scheduler_type",
    f"{TRAIN} deepspeed=zero1 +deepspeed.config.scheduler.type=WarmupCosineLR": "warmup_num_steps: is missing",
    f"{TRAIN} deepspeed=zero1 +deepspeed.config.optimizer.type=Adam trainer.optim=sgd": "beside the JSON's optimizer",
    f"{TRAIN} deepspeed=zero1 +deepspeed.config.tensor_parallel.autotp_size=2": "only data parallelism",
    f"{TRAIN} deepspeed=zero2 deepspeed.config.zero_optimization.stage=4": "a stage from 0 to 3",
    f"{TRAIN} deepspeed=zero2 deepspeed.config.zero_optimization.offload_param.device=cpu": "needs ZeRO stage 3",
    f"{TRAIN} data.path=pair.tsv": "no such file. Did you mean pairs.tsv?",
    f"{TRAIN} data.source=two.txt": "both data.source and data.target",
    f"{TRAIN} data.source=two.txt data.target=three.txt": "has 2 lines",
    f"{TRAIN} data.path=pairs.tsv data.target_lang=de": "has the columns en, hr; it needs text under en and de",
    f"{TRAIN} data.path=pairs.tsv": "holds out all 1 examples",
    f"{TRAIN} data.path=conf": "holds files of several kinds",
    f"{TRAIN} data.path=pairs.tsv data.top=5": "needs MaCoCu's columns",
    f"{TRAIN} data.encoding=ansi": "is not an encoding",
    f"{TRAIN} data.columns=[en,en]": "names one column twice",
    f"{TRAIN} data.sources=[{{path:pair.tsv}}]": "data.sources.0.path=",
    f"{TRAIN} data.sources=[{{path:pairs.tsv}},{{path:pairs.tsv}}]": "two of them are called pairs",
    f"{TRAIN} data.sources=[{{path:pairs.tsv,weight:2}},{{path:sample:en-hr}}]": "only some have a weight",
    f"{TRAIN} data.sources=[{{path:pairs.tsv,wieght:2}}]": "Did you mean data.sources.0.weight?",
    f"{TRAIN} data.task=text data.both_directions=true": "needs translation pairs",
    f"{TRAIN} model.name=gpt data.max_length=4096": "the model has 1024 positions",
    f"{TRAIN} prompt.name=translat": "Did you mean translate?",
    f"{TRAIN} prompt.name=prompt.yaml": "needs {input}, and after it one {output}",
    f"{TRAIN} prompt.language=fi": "Choose from: en, hr",
    f"{TRAIN} model.name=./absent": "no such folder",
    f"{TRAIN} model.name=cut": "model.safetensors is damaged",
    f"{TRAIN} model.name=mute": "has no tokenizer",
    f"{TRAIN} model.name=org/absent": "not a folder, a run, or a model that the Hub gives",
    f"{TRAIN} model.name=org/absent cluster=slurm": "Run `hf download org/absent` first",
    f"{TRAIN} model.name=huge {LEONARDO}": "each A100 64 GB has 64.",
    "experiment=mt-eval model.name=mt-train-0123456789": "no such run in",
    "experiment=mt-eval model.name=tiny generation.temperature=0.7": "no effect without sampling",
    f"{TRAIN} then=mt-evl": "then=mt-evl: no such experiment. Did you mean mt-eval?",
    f"{TRAIN} then=mt-eval data.validation=0": "no held-out pairs",
    f"{TRAIN} then=grid": "is itself a sweep",
    "experiment=mt-eval model.name=tiny then=mt-eval": "action=evaluation leaves no model",
    f"experiment=mt-eval model.name=tiny prepare.ahead=true {LEONARDO}": "has no tokens to prepare",
    f"{ECHO} action.uses=[comand]": "Did you mean command?",
    f"{ECHO} experiment=unlisted": "its defaults must be a list",
    f"{TRAIN} root=two.txt/runs": "is not a folder",
    f"{TRAIN} trainer.save_total_limit=1000000000": "GB free, and checkpoints and models need",
    "action=command": "command.line: is required",
    "action=command 'command.line=echo \"open'": "bash cannot read it",
    f"{ECHO} env.HF_TOKEN=abc": "a secret would be written",
    f"{ECHO} env.A-B=1": "not a valid name",
    f"{ECHO} resources.nodes=2": "cluster=local has 1 node",
    f"{ECHO} cluster=slurm": "this machine has no sbatch",
    f"{ECHO} cluster=leonardo dry_run=true": "leonardo requires an account",
    f"{ECHO} {LEONARDO} resources.nodes=300": "resources.nodes=300: boost_usr_prod with QOS boost_qos_bprod allows at most 256",
    f"{ECHO} {LEONARDO} resources.nodes=16 resources.time=2d": "resources.time=48h: boost_usr_prod with QOS normal allows at most 24h",
    f"{ECHO} {LEONARDO} cluster.qos=boost_qos_bprod": "no fewer than 65 nodes",
    f"{ECHO} {LEONARDO} cluster.qos=boost_qos_debug": "Did you mean boost_qos_dbg?",
    f"{ECHO} {LEONARDO} resources.gpus_per_node=8": "at most 4 GPUs a node",
    f"{ECHO} {LEONARDO} resources.gpus_per_node=2 resources.ranks_per_node=4": "ranks cannot share one",
    f"{ECHO} {LEONARDO} cluster.sbatch.gres=tmpfs:10g": "no local disk",
    f"{ECHO} {LEONARDO} cluster.sbatch.time=10": "Use resources.time instead",
    f"{ECHO} {LEONARDO} 'cluster.sbatch.comment=a\nb'": "cannot hold a line break",
    f"{ECHO} {LEONARDO} resources.nodes=4 resources.time=10h budget=3000": "14,080 core-hours with 10 requeues a run, and 1,280 with none. Set recovery.max_requeues=1",
    f"{ECHO} {LEONARDO} sweep.share_node=true env.N=1,2": "only one-GPU points can share",
    f"{ECHO} {MN5} resources.memory_gb=100": "marenostrum5 refuses --mem",
    f"{ECHO} {MN5} resources.cpus_per_rank=8": "requires 20 cores a GPU",
    f"{ECHO} {MN5} cluster.qos=acc_debug resources.nodes=1,2": "takes 1 jobs from you at once",
    f"{ECHO} cluster=lumi cluster.account=a dry_run=true resources.cpus_per_rank=8": "at most 56 cores a node",
    f"{ECHO} cluster=frontier cluster.account=a dry_run=true resources.nodes=80 resources.time=3h": "allows at most 2h",
    f"{ECHO} trainer.seed=range(1000) env.N=range(1000)": "1,000,000 points, above the limit of 20,000",
    f"{ECHO} trainer.seed=range(0)": "sweeps over no values",
    f"{ECHO} trainer.seed=1,2,x": "trainer.seed=x",
    f"{ECHO} {LEONARDO} cluster.sbatch.gres=gpu:a100:2": "Set resources.gpus_per_node=2 too",
    f"{ECHO} {LEONARDO} cluster.sbatch.gres=gpu:2080:3": "Set resources.gpus_per_node=3 too",
    f"{ECHO} {LEONARDO} cluster.sbatch.cluster=other": "batchyard sets this option",
    f"{ECHO} cluster.account=a": "means nothing to cluster=local",
    f"{ECHO} ~trainer.lerning_rate": "Did you mean trainer.learning_rate?",
    f"{ECHO} resources.gpus=4": "Did you mean resources.gpus_per_node?",
    f"{ECHO} deepspeed=zeor2 cluster=leonrdo": "Did you mean leonardo?",
    f"{ECHO} experiment=blank": "env.X: is required",
    f"{ECHO} experiment=dotted": "takes no dotted keys",
    "experiment=named": "defaults: [{override /action: training}]",
    f"{ECHO} experiment=short": "Rename short.yml to short.yaml",
    f"{ECHO} params.login=hf_{'a' * 34}": "params.login: holds the value of $HF_TOKEN",
    f"{ECHO} action.checks=[os:getcwd]": "failed with TypeError",
    f"{ECHO} trainer.seed=range(0,1e400)": "above the limit",
    f"{ECHO} trainer.learning_rate=inf": "must be a finite number",
    f"{TRAIN} data.validation=100": "a number below 1",
    f"{ECHO} root=a,b": "must be the same for all points",
    f"{ECHO} {LEONARDO} resources.time=1h,9d": "allows at most 96h",
    f"{ECHO} sweep.rows=rows.csv": "line 2 has '0,5' under trainer.learning_rate",
    f"{ECHO} experiment=tabs": "tabs.yaml: not valid YAML: line 2",
    f"{ECHO} experiment=twice": "the key seed is given twice",
    f"{ECHO} params.x=${{params.y}}": "cannot be interpolated",
    f"{ECHO} action.run=nowhere:run": "the module nowhere is neither installed nor in the current folder",
    "status mt-train-0123": "No run, sweep or job is called",
}


@pytest.fixture(scope="module")
def props(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("props")
    for name in ("tiny", "cut", "mute", "gpt"):
        shutil.copytree(tiny_model, folder / name)
    (folder / "mute/tokenizer.json").unlink()
    save_file({"wpe.weight": np.zeros((1024, 32))}, folder / "gpt/model.safetensors")
    with (folder / "cut/model.safetensors").open("r+b") as file:
        file.truncate(5000)
    # Without a safetensors header its size comes from the config.
    (write_tiny_model(folder / "huge", **LLAMA_70B) / "model.safetensors").rename(folder / "huge/pytorch_model.bin")
    (folder / "conf/experiment").mkdir(parents=True)
    texts = {
        "two.txt": "a\nb\n",
        "three.txt": "a\nb\nc\n",
        "pairs.tsv": "en\thr\none\tjedan\n",
        "broken.json": "{",
        "batch.json": json.dumps({"train_batch_size": 64}),
        "prompt.yaml": "en: {en: ['Translate {input}']}",
        "rows.csv": "trainer.seed;trainer.learning_rate\n1;0,5\n",
        "conf/experiment/tabs.yaml": "trainer:\n\tseed: 1",
        "conf/experiment/blank.yaml": "env:\n  X: ???",
        "conf/experiment/dotted.yaml": "trainer.seed: 1",
        "conf/experiment/named.yaml": "action: training",
        "conf/experiment/unlisted.yaml": "defaults: 5",
        "conf/experiment/grid.yaml": "{defaults: [mt-eval], sweep: {grid: {generation.num_beams: [1, 2]}}}",
        "conf/experiment/seen.yaml": "{defaults: [{override /action: evaluation}], data: {path: 'sample:en-hr'}}",
        "conf/experiment/short.yml": "",
        "conf/experiment/twice.yaml": "trainer: {seed: 1, seed: 2}",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def among_props(cli, props, monkeypatch):
    monkeypatch.chdir(props)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return lambda line, status=2: cli(*shlex.split(line), status=status)


@pytest.mark.parametrize("line", MISTAKES)
def test_mistake(among_props, props, line):
    done = among_props(line)
    assert MISTAKES[line] in done.stderr
    assert done.stdout == ""
    assert not (props / "outputs").exists()


def test_mistakes_are_reported_together(among_props):
    said = among_props(
        f"{TRAIN} cluster=leonardo dry_run=true trainer.lr=1 resources.nodes=300 data.path=absent.tsv"
    ).stderr
    for key in ("trainer.lr=1", "cluster.account", "resources.nodes=300", "data.path=", "trainer.global_batch_size=16"):
        assert f"error: {key}" in said


def test_a_check_can_be_overruled_by_name(among_props):
    line = f"{ECHO} {LEONARDO} resources.nodes=300"
    assert "[max-nodes]" in among_props(line).stderr
    assert "--nodes=300" in among_props(f"{line} skip_checks=[max-nodes]", status=0).stdout


def test_a_queue_without_chains_takes_a_follow_up_but_no_second_turn(among_props):
    line = f"{TRAIN} cluster=frontier cluster.account=a dry_run=true rehearse=true"
    among_props(f"{line} then=mt-eval", status=0)
    assert "[chaining]" in among_props(f"{line} trainer.seed=1,2").stderr


def test_an_unconfirmed_rule_only_warns(among_props):
    done = among_props(f"{ECHO} {LEONARDO} cluster.qos=boost_qos_dbg resources.nodes=4", status=0)
    assert "warning: resources.nodes=4" in done.stderr
    assert "not checked: The account, QOS and live limits" in done.stderr


def test_the_setting_named_for_memory_does_fit(among_props):
    line = f"{TRAIN} model.name=huge {LEONARDO} resources.nodes=8 trainer.global_batch_size=256"
    setting = among_props(line).stderr.partition(" With ")[2].partition(" it needs")[0]
    assert "deepspeed=zero3" in setting
    assert "[memory]" not in among_props(f"{line} {setting}", status=0).stderr


def test_a_follow_up_is_refused_test_sentences_that_will_be_trained_on(among_props):
    said = among_props(f"{TRAIN} then=seen trainer.seed=1,2 data.validation=0 dry_run=true").stderr
    assert said.count("150 of the 150 test examples were trained on") == 1
    assert "[overlap]" not in among_props(f"{TRAIN} then=mt-eval dry_run=true", status=0).stderr


@pytest.mark.parametrize("words", [TRAIN, f"{TRAIN} then=mt-eval", "action=evaluation model.name=tiny prompt.shots=2"])
def test_a_dry_run_downloads_no_dataset(among_props, monkeypatch, words):
    monkeypatch.setattr("batchyard.launch.plan.inputs.would_download", lambda name: name == "owner/pairs")
    monkeypatch.setattr("batchyard.data_tools.readers.arrow.hub_dataset", lambda *_: pytest.fail("it was read"))
    said = among_props(f"{words} data.path=owner/pairs dry_run=true", status=0).stderr
    assert "not checked: The data, and the id that follows from it" in said


def test_a_secrets_value_is_refused_and_not_shown(among_props, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_plantedplanted")
    said = among_props(f"{ECHO} 'command.line=login hf_plantedplanted'").stderr
    assert "command.line: holds the value of $HF_TOKEN" in said
    assert "planted" not in said


def test_own_action_adds_a_check(user):
    check = "from batchyard.spec.errors import Problem\ndef check(spec):\n    yield Problem('params.x', 1, 'is odd', check='odd')"
    user.write("my_checks.py", check)
    action = user.own_action("def run(spec, context): return {'ok': 1}", extra="checks: [my_checks:check]")
    assert "error: params.x=1: is odd. [odd]" in user.run(action, status=2).stderr
    user.run(action, "skip_checks=[odd]")


@pytest.mark.parametrize(
    "line", ["--help", f"{TRAIN} dry_run=true", f"{TRAIN} then=mt-eval {LEONARDO}", f"{TRAIN} trainer.lr=1"]
)
def test_planning_imports_nothing_heavy(user, props, line):
    command = [sys.executable, "-X", "importtime", user.main, *line.split()]
    imports = subprocess.run(command, cwd=props, env=user.env, capture_output=True, text=True, check=False).stderr
    names = {row.rpartition("|")[2].strip().partition(".")[0] for row in imports.splitlines()}
    assert "hydra" in names
    assert not names & {"torch", "transformers", "deepspeed", "peft"}
