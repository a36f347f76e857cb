"""Connect the nodes for a line that starts torchrun, accelerate or deepspeed, and check that line's options."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from batchyard.launch.own_code.code import SHELL_SUFFIXES, Code
from batchyard.launch.own_code.finding import code_of
from batchyard.launch.own_code.kept import kept_for
from batchyard.launch.own_code.shell_text import Word, edited
from batchyard.launch.shell.launcher_text import Launch, launches_in
from batchyard.launch.shell.settings import CommandSpec
from batchyard.runs.context import Context
from batchyard.spec.cluster import Placement
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec

_NODES = ("nnodes", "num_machines", "num_nodes")
_EACH_NODE = ("nproc_per_node", "nproc", "num_gpus", "num_accelerators")
_NODE_RANK = ("node_rank", "machine_rank")
_ADDRESS = ("master_addr", "rdzv_endpoint", "main_process_ip")
_RENDEZVOUS = (*_NODES, *_NODE_RANK, *_ADDRESS, "master_port", "main_process_port", "rdzv_id")
# The variables that a job has by the time its line starts.
_SET_IN_JOB = re.compile(r"SLURMD?_\w+|MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|(LOCAL_)?WORLD_SIZE|RANDOM")


def check(spec: PlannedSpec) -> Iterator[Problem]:
    line, placement = CommandSpec.of(spec).line or "", spec.placement
    own = launches_in(line)
    inner = {name: found for name, found in _in_scripts(code_of(spec)).items() if found}
    if placement.ranks_per_node > 1 and (own or inner):
        name, launch = ("the line", own[0]) if own else next((name, found[0]) for name, found in inner.items())
        reason = f"{name} starts {launch.launcher}, which would start its processes on each of a node's ranks"
        gpus = f" resources.gpus_per_node={placement.gpus_per_node}" * bool(placement.gpus_per_node)
        fix = f"Set resources.ranks_per_node=1{gpus}."
        yield Problem("resources.ranks_per_node", placement.ranks_per_node, reason, fix, "launcher")
    for launch in own:
        yield from _check_launch(launch, line, spec)


def _in_scripts(code: Code | None) -> dict[str, list[Launch]]:
    copies = code.copies.items() if code else ()
    return {code.name_of(path): launches_in(text) for path, text in copies if code and path.endswith(SHELL_SUFFIXES)}


def _check_launch(launch: Launch, line: str, spec: PlannedSpec) -> Iterator[Problem]:
    placement = spec.placement

    def refusal(reason: str, edits: Mapping[Word, str], otherwise: str = "") -> Problem:
        better = re.sub(
            r"(\\\n|[ \t])*\0", "", edited(line, {word: new or "\0" for word, new in edits.items()})
        ).strip()
        fix = f"{otherwise}, or use: {better}" if otherwise else f"Use: {better}"
        return Problem("command.line", None, reason, fix, "launcher")

    wrong = _unfit_options(launch, line, spec)
    dropped = {word: "" for name in _RENDEZVOUS if name in launch.options for word in launch.options[name].words}
    dropped |= {word: "" for name in wrong for word in launch.options[name].words}
    texts = [word.text for word in launch.head]
    if launch.launcher == "deepspeed" and placement.nodes > 1 and "no_ssh" not in launch.options:
        words = [*launch.head[texts.index("srun") if "srun" in texts else -1 :]]
        edits = dict.fromkeys([*words, *(word for one in launch.options.values() for word in one.words)], "")
        program = "" if "no_python" in launch.options else "python -m" if "module" in launch.options else "python"
        reason = "deepspeed would reach the other nodes by ssh. Without it, each GPU gets a rank that DeepSpeed joins"
        yield refusal(reason, edits | {launch.head[-1]: program})
    elif "srun" in texts:
        end = next(index for index, text in enumerate(texts) if re.search("python|torchrun|accelerate|deepspeed", text))
        edits = dict.fromkeys(launch.head[texts.index("srun") : end], "")
        yield refusal("the line is already started by srun, once a node", edits | dropped)
    elif wrong:
        nodes = launch.number(*_NODES)
        otherwise = f"Set resources.nodes={nodes}" if nodes and nodes != placement.nodes else ""
        yield refusal("; ".join(wrong.values()), dropped, otherwise)
    elif (count := _processes_a_node(launch, placement)) < placement.gpus_per_node:
        reason = f"{launch.launcher} starts {count} processes a node, and leaves the other GPUs idle"
        fix = f"Set it to {count}."
        yield Problem("resources.gpus_per_node", placement.gpus_per_node, reason, fix, "idle-gpus", "warning")


def _unfit_options(launch: Launch, line: str, spec: PlannedSpec) -> dict[str, str]:
    """Return the launcher's options that do not fit the job, each with the reason."""
    nodes, gpus, wrong = spec.placement.nodes, spec.placement.gpus_per_node, {}
    # Setup lines and sourced files may set any variable.
    is_known = not spec.cluster.setup and not re.search(r"(^|[\s;&])(source|\.)\s", line)
    variables = {*spec.env, *spec.cluster.env, *os.environ, *re.findall(r"(\w+)=", line)}
    for name, option in launch.options.items():
        value, number = option.value or "", launch.number(name)
        named = re.findall(r"\$\{?([A-Za-z_]\w*)(?![\w:-])|\$([A-Za-z_]\w*)", value)
        unset = [one for one in map("".join, named) if one not in variables and not _SET_IN_JOB.fullmatch(one)]
        if unset and is_known and name in (*_RENDEZVOUS, *_EACH_NODE, "num_processes"):
            why = f"names ${unset[0]}, which nothing sets"
        elif name in _NODES and number not in (None, nodes):
            why = f"is not the job's {nodes}"
        elif name in _EACH_NODE and 0 < gpus < (number or 0):
            why = f"exceeds the {gpus} GPUs a node"
        elif name == "num_processes" and number and (0 < gpus * nodes < number or number % nodes):
            why = f"does not fit {nodes} nodes of {gpus} GPUs"
        elif nodes > 1 and (name == "standalone" or (name in (*_NODE_RANK, *_ADDRESS) and "$" not in value)):
            why = f"would keep the {nodes} nodes from connecting"
        else:
            continue
        wrong[name] = f"{' '.join(word.text for word in option.words)} {why}"
    return wrong


def _processes_a_node(launch: Launch, placement: Placement) -> int:
    in_all = (launch.number("num_processes") or 0) // placement.nodes
    return launch.number(*_EACH_NODE) or in_all or placement.gpus_per_node or 1


def variables(spec: PlannedSpec, context: Context) -> dict[str, str]:
    """Return the variables from which torchrun takes its defaults. They work inside a shell script too."""
    found = launches_in(CommandSpec.of(spec).line or "")
    found += [launch for own in _in_scripts(kept_for(context.attempt)).values() for launch in own]
    if not found or spec.placement.ranks_per_node > 1:
        return {}
    placement, env = spec.placement, os.environ
    defaults = {
        "PET_NNODES": placement.nodes,
        "PET_NODE_RANK": context.rank,
        "PET_NPROC_PER_NODE": placement.gpus_per_node or 1,
        "PET_RDZV_ENDPOINT": f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}",
        # torchrun's default would kill a script half a minute into the save that preemption asks for.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": to_seconds(spec.recovery.hang_after),
    }
    given = {name: env.get(name, str(value)) for name, value in defaults.items()}
    if env.get("OMP_NUM_THREADS", "").isdigit() and "OMP_NUM_THREADS" not in spec.env | spec.cluster.env:
        given["OMP_NUM_THREADS"] = str(max(1, int(env["OMP_NUM_THREADS"]) // _processes_a_node(found[0], placement)))
    return given


def with_rendezvous(line: str, spec: PlannedSpec) -> str:
    """Add the rendezvous options to accelerate and deepspeed, which read no variables for them.

    The line's own options come later, and so win.
    """
    placement, edits = spec.placement, {}
    for launch in launches_in(line) if placement.ranks_per_node == 1 else ():
        # Runs that share a node would meet at the same default port.
        options = {"deepspeed": ['--master_port "$MASTER_PORT"'], "accelerate": ['--main_process_port "$MASTER_PORT"']}
        added = options.get(launch.launcher, [])
        if launch.launcher == "accelerate":
            processes = placement.nodes * _processes_a_node(launch, placement)
            added += [f'--num_machines {placement.nodes} --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR"']
            added += [f"--num_processes {processes}"] * bool(placement.gpus_per_node or placement.nodes > 1)
            # The default for DeepSpeed is ssh.
            added += ["--deepspeed_multinode_launcher standard"] * (placement.nodes > 1)
            has_kind = launch.options.keys() & {"config_file", "cpu", "multi_gpu", "use_deepspeed", "use_fsdp"}
            added += ["--multi_gpu"] * (processes > 1 and not has_kind and not _has_default_config())
        edits[launch.head[-1]] = " ".join([launch.head[-1].text, *added])
    return edited(line, edits)


def _has_default_config() -> bool:
    """Tell whether `accelerate config` has chosen the kind of parallelism."""
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME, "accelerate/default_config.yaml").exists()
