"""The wizard's questions. The answers are returned as KEY=VALUE overrides."""

import getpass
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from batchyard.cli.wizard import configs
from batchyard.cli.wizard.asking import ask, ask_lines, choose_one, choose_some, show_menu
from batchyard.cli.wizard.configs import Config
from batchyard.cli.wizard.device import detect_device
from batchyard.launch.compose.composer import Composer
from batchyard.launch.compose.overrides import parse_override
from batchyard.spec.errors import Refused
from batchyard.spec.quoting import quoted
from batchyard.spec.secrets import is_credential

_BACKENDS = ("Megatron (Primus)", "TorchTitan (Primus)", "batchyard (its experiments, and yours)")
# In a Primus run, any other key is an option of Primus.
_OWN_KEYS = (
    "primus", "cluster", "resources", "env", "recovery", "monitoring", "sweep", "root", "budget", "skip_checks",
    "dry_run", "wait", "fresh", "rehearse", "name", "then",
)  # fmt: skip


def ask_what_to_run() -> list[str]:
    backend = _BACKENDS[choose_one("What is to run?", _BACKENDS)].split()[0].lower()
    if backend == "batchyard":
        chosen = _choose_configs("Experiments", configs.experiments(), configs.edit_experiment)
        return [override_for("experiment", [config.name for config in chosen])]

    def read_checkout(text: str) -> Path:
        if not configs.primus_configs(checkout := Path(os.path.expanduser(text)), backend):  # noqa: PTH111
            raise ValueError(f"There are no configs in {checkout / 'examples' / backend / 'configs'}.")
        return checkout.absolute()

    print()
    checkout = ask("Primus's folder", read_checkout, os.environ.get("PRIMUS_PATH", "."))
    by_device = configs.primus_configs(checkout, backend)
    devices = list(by_device)
    if device := detect_device(devices):
        print(f"rocminfo finds a GPU for the {device} configs.")
    else:
        device = devices[choose_one("rocminfo finds none of these GPUs here. Which is it for?", devices)]
    chosen = _choose_configs(f"Configs for {device}", by_device[device], configs.edit_primus_config)
    # A config in the checkout is named relative to it. An edited copy's path is relative already.
    paths = [config.path.relative_to(checkout) if config.path.is_absolute() else config.path for config in chosen]
    return [
        "action=primus",
        override_for("primus.path", [str(checkout)]),
        f"primus.backend={backend}",
        override_for("primus.config", [str(path) for path in paths]),
    ]


def _choose_configs(title: str, offered: Sequence[Config], edit: Callable[[Config], Config]) -> list[Config]:
    show_menu(title, [(config.name, config.about()) for config in offered])
    chosen = [offered[index] for index in choose_some("Run which?", len(offered))]
    show_menu("Chosen", [(config.name,) for config in chosen])
    for index in choose_some("View which?", len(chosen), may_be_none=True):
        print(f"\n--- {chosen[index].path}\n{chosen[index].text()}")
    for index in choose_some("Edit a copy of which?", len(chosen), may_be_none=True):
        chosen[index] = edit(chosen[index])
    return chosen


def override_for(key: str, values: Sequence[str]) -> str:
    """Write KEY=VALUE, or a sweep over several values, with quotes if Hydra would split or change one."""
    if all(re.fullmatch(r"[\w./:+-]*", value) and value != "null" for value in values):
        return f"{key}={','.join(values)}"
    return f"{key}={','.join(map(quoted, values))}"


def ask_where() -> list[str]:
    clusters = Composer().groups["cluster"]
    cluster = clusters[choose_one("Where is it to run?", clusters, default="local")]
    if cluster == "local":
        return []
    account = ask("Account, unless the site's profile has one", str)
    return [f"cluster={cluster}", *([override_for("cluster.account", [account])] if account else [])]


def ask_overrides(*, for_primus: bool, after_refusal: bool = False) -> list[str]:
    groups = Composer().groups

    def read(text: str) -> str:
        key, equals, value = (part.strip() for part in text.partition("="))
        takes_back = after_refusal and key.startswith("~")
        if not equals and not takes_back:
            raise ValueError("Write it as key=value.")
        key = key.lstrip("+~")
        key = f"primus.options.{key}" if for_primus and key.partition(".")[0] not in _OWN_KEYS else key
        if takes_back:
            return f"~{key}"
        override = f"{key}={value}"
        try:
            parse_override(override, groups)
        except Refused as refusal:
            raise ValueError(str(refusal)) from None
        return override

    if after_refusal:
        return ask_lines("Put it right with key=value, or take an override back with ~key. None gives up.", read)
    example = "train_iters=20" if for_primus else "trainer.max_steps=20"
    return ask_lines(f"Overrides, such as {example} or resources.nodes=1,2.", read)


def ask_variables() -> list[str]:
    def read(text: str) -> str:
        if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", text)):
            raise ValueError("Write it as NAME=value. The value may be empty.")
        if is_credential(match[1], match[2]):
            raise ValueError("A secret would be written to the run's spec. Export it in your shell instead.")
        return override_for(f"env.{match[1]}", [match[2]])

    return ask_lines("Environment variables, such as HSA_NO_SCRATCH_RECLAIM=1.", read)


def ask_token() -> bool:
    """Ask for a Hugging Face token unless one is set, and return whether the user typed one.

    It is stored only in this process's environment, which the runs inherit.
    """
    if os.environ.get("HF_TOKEN"):
        print("\nThe Hugging Face token is taken from $HF_TOKEN.")
        return False
    if token := getpass.getpass("\nHugging Face token (not shown; empty for none): ").strip():
        os.environ["HF_TOKEN"] = token
    return bool(token)
