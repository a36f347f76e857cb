"""Plain scripts on Transformers' and TRL's trainers, and runs of them that faults can strike."""

import json
import subprocess
from pathlib import Path

from safetensors.numpy import load_file

from batchyard.hpc_tech.ranks import free_port

from . import pacing
from .faults import BatchyardScene
from .user import REPO, wait_until

_SCRIPT = """
import os
import sys

import datasets
import transformers
{imports}

name, config = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None
pairs = [line.split("\\t") for line in open(os.environ.get("BATCHYARD_DATA", "pairs.tsv")).read().splitlines()]
arguments = {config}(
    "out", use_cpu=True, bf16=False, deepspeed=config, max_steps={steps}, save_steps={save_steps}, logging_steps=1,
    learning_rate=3e-3, per_device_train_batch_size=2, gradient_accumulation_steps=2, disable_tqdm=True, {more}
)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
data = datasets.Dataset.from_list([{example} for source, target in pairs])
trainer = {trainer}(model, args=arguments, train_dataset=data, processing_class=tokenizer, {options})
trainer.train()
trainer.save_model("final")
"""
_KINDS = {
    "Trainer": {
        "example": "tokenizer(source + target)",
        "options": "data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)",
    },
    "SFT": {"example": "dict(prompt=source, completion=' ' + target)"},
    "DPO": {"example": "dict(prompt=source, chosen=' ' + target, rejected=' ' + source)"},
    "GRPO": {
        "example": "dict(prompt=source)",
        "more": "num_generations=2, max_completion_length=6",
        "options": "reward_funcs=lambda completions, **_: [float(len(text)) for text in completions]",
    },
}
_AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
_ZERO3 = {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}, **_AUTO}
RIG = "export PYTHONPATH=rig:$PYTHONPATH; "


def script(kind, *, changed=True):
    names = {"imports": "import trl", "config": f"trl.{kind}Config", "trainer": f"trl.{kind}Trainer"}
    if kind == "Trainer":
        names = {"imports": "", "config": "transformers.TrainingArguments", "trainer": "transformers.Trainer"}
    steps = {"steps": pacing.TOTAL_STEPS, "save_steps": pacing.SAVE_STEPS}
    text = _SCRIPT.format(**{"more": "", "options": ""} | names | steps | _KINDS[kind])
    return text.replace("trainer.train()", "import batchyard; batchyard.train(trainer)") if changed else text


def write_project(user, kind, *, changed=True):
    """An epoch is three steps on two ranks, so that runs go on from inside one and from its end."""
    user.write("train.py", script(kind, changed=changed))
    user.write("pairs.tsv", "\n".join((REPO / "data_tools/samples/en-hr.tsv").read_text().splitlines()[1:25]))
    user.write("zero3.json", json.dumps(_ZERO3))
    user.write("rig/sitecustomize.py", Path(__file__).with_name("script_rig.py").read_text())
    user.write("rig/pacing.py", Path(pacing.__file__).read_text())


def start_unchanged(user, kind, *arguments):
    """Start two ranks of the script as it was before its line was changed, with no batchyard about."""
    write_project(user, kind, changed=False)
    env = user.env | {"PYTHONPATH": "rig", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        subprocess.Popen(
            ["python", "train.py", *map(str, arguments)], cwd=user.cwd, env=env | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]


def weights(folder):
    return {name: tensor.tobytes() for name, tensor in load_file(folder / "model.safetensors").items()}


class ScriptScene(BatchyardScene):
    def __init__(self, folder, cluster, kind, line):
        super().__init__(folder, cluster, None, None)
        self.line = RIG + line
        write_project(self.user, kind)

    def words(self, *more):
        return ["action=command", f"command.line={self.line}", *more]

    def start_local(self):
        process = self.user.start(*self.words("resources.ranks_per_node=2"), start_new_session=True)
        self.run = wait_until(lambda: next(self.user.root.glob("runs/command-*"), None))
        return process
