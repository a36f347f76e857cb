"""Write a model card: what the model came from, how to use it, its scores, and how it was made."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from batchyard.console.tables import Column
from batchyard.data_tools import inputs
from batchyard.data_tools.mixture import Mixture
from batchyard.export.command import command_of
from batchyard.export.redacting import Redactor
from batchyard.export.snippet import snippet_of
from batchyard.export.subject import Subject, device_names, had_gpu
from batchyard.launch.control.select import in_order_of_submission
from batchyard.models import locate
from batchyard.report import columns, cost
from batchyard.report.entries import Entry, read_run
from batchyard.report.grids import Grid
from batchyard.report.scored_on import Scored
from batchyard.report.scores import scores_grid
from batchyard.report.tables import tabulate
from batchyard.report.text import markdown_grid, markdown_text
from batchyard.runs.folder import Run
from batchyard.spec import keys
from batchyard.spec.errors import Refused
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

_SETTINGS = (
    "trainer.learning_rate", "trainer.lr_scheduler_type", "trainer.warmup_steps", "trainer.global_batch_size",
    "trainer.optim", "trainer.weight_decay", "trainer.seed", "data.max_length",
)  # fmt: skip
_ADAPTER_SETTINGS = ("peft.r", "peft.lora_alpha", "peft.lora_dropout", "peft.target_modules")
_RESULTS = ("examples", "tokens", "steps", "eval_loss_before", "eval_loss")
_LIBRARIES = ("batchyard", "torch", "transformers", "peft")


def card_of(subject: Subject, title: str, precision: str, tokenizer: Any) -> str:
    """Return the model card as Markdown, with the Hub's metadata at its top."""
    stages = zip(subject.chain, [None, *(spec for _, spec in subject.chain[:-1])], strict=True)
    sections = [
        f"---\n{yaml.safe_dump(_metadata(subject), sort_keys=False, allow_unicode=True)}---",
        f"# {_text(title)}",
        _summary(subject, precision),
        "## Use",
        _fenced("python", snippet_of(subject.last, tokenizer)),
        *_scores(subject),
        "## How it was made",
        *(part for (run, spec), earlier in stages for part in _stage(run, spec, earlier)),
        "The commands name each file without its folder, and each earlier run by the id that it had.",
    ]
    return "\n\n".join(sections) + "\n"


def _text(value: Any) -> str:
    return markdown_text(columns.plain(value))


def _fenced(language: str, code: str) -> str:
    """Put code in a Markdown block whose fence is longer than any run of backticks in the code."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _is_on_hub(subject: Subject) -> bool:
    """Return whether the first run began from a Hub model's published weights."""
    origin = subject.origin
    return not origin.random_weights and not str(origin.name).startswith("/") and locate.is_hub_id(str(origin.name))


def _pairs(spec: PlannedSpec) -> list[tuple[str, str]]:
    """List the (source, target) language pairs of a run's translation data."""
    parts = [part for part in Mixture(spec.data).parts.values() if part.task == "translation"]
    both = [(part.target_lang, part.source_lang) for part in parts if part.both_directions]
    found = [(part.source_lang, part.target_lang) for part in parts] + both
    return list(dict.fromkeys(found)) if "data" in spec.action.reads else []


def _metadata(subject: Subject) -> dict[str, Any]:
    """Return the card's YAML header, which the Hub reads."""
    tags = (tag for _, spec in subject.trainings for pair in _pairs(spec) for tag in pair)
    names = (name for _, spec in subject.trainings for source in spec.data.all_sources for name in source.inputs)
    found = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "base_model": subject.origin.name if _is_on_hub(subject) else None,
        # The Hub accepts only bare language codes here, with no script or region.
        "language": list(dict.fromkeys(re.split("[-_]", tag)[0].lower() for tag in tags)),
        "datasets": list(dict.fromkeys(filter(inputs.is_hub_id, names))),
        "tags": ["batchyard", *["translation"] * bool(_pairs(subject.last))],
    }
    return {key: value for key, value in found.items() if value}


def _summary(subject: Subject, precision: str) -> str:
    """Write the card's first paragraph: the base model, the purpose, and the precision of the weights."""
    origin, source, redact = subject.origin, subject.source, Redactor(subject.run, subject.source.spec)
    base = _text(redact(origin.name))
    if _is_on_hub(subject):
        base = f"[{base}](https://huggingface.co/{origin.name})" + (
            f" at {_text(origin.revision)}" if origin.revision else ""
        )
    pairs = ", ".join("-".join(pair) for pair in _pairs(subject.last))
    purpose = f" to translate {_text(pairs)}" if pairs else ""
    start = f"random weights in the shape of {base}" if origin.random_weights else base
    sentences = [f"Trained{purpose} from {start}." if subject.trainings else f"A copy of {base}."]
    if (step := source.spec.model.step) is not None:
        sentences += [f"It is the checkpoint of step {step:,} of the last run below."]
    bits = None if source.base else source.saved_quantization
    sentences += [f"Its weights are in {f'{bits}, and need bitsandbytes' if bits else precision}."]
    if source.base:
        rounded = f", as {source.quantization} quantization rounded it" if source.quantization else ""
        sentences += [f"The adapter is merged into its base{rounded}."]
    if precision != "fp32" and (source.base or precision != subject.precision):
        sentences += ["Rounding to 16 bits came after any scores below, and may change some outputs."]
    sentences += [] if origin.random_weights else ["The licences of the base model and of the data apply."]
    return " ".join(sentences)


def _evaluations(subject: Subject) -> Iterator[Entry]:
    """Yield the completed evaluations of this model. A copy that is not quantized counts as the same model."""
    root, specs = subject.run.root, {}
    for run in in_order_of_submission(root):
        try:
            specs[run.id] = load_spec(run.spec_file)
        except Refused:
            continue

    def original(name: str) -> str:
        spec = specs.get(name)
        is_plain = spec and spec.action.copies and not any(getattr(own, "quantize", None) for own in spec.own_sections)
        return original(str(spec.model.name)) if spec and is_plain else name

    for run_id, spec in specs.items():
        is_ours = spec.action.scores and not spec.rehearse and original(str(spec.model.name)) == original(subject.name)
        if is_ours and (run := root.run(run_id)).is_completed():
            yield read_run(run, "completed")


def _scores(subject: Subject) -> Iterator[str]:
    """Yield the card's "Scores" section, or nothing if the model has not been evaluated."""
    redact = Redactor(subject.run, subject.source.spec)
    tables = [table for table in tabulate(list(_evaluations(subject))) if table.comparison]
    yield from ["## Scores"] if tables else ()
    for table in tables:
        grid = scores_grid(table, tests_anew=False)
        shown = [Column(one.heading, redact(one.cells), one.is_number, redact(one.group)) for one in grid.columns]
        yield markdown_grid(Grid("", [], shown, redact([*_test_sets(table.entries, redact), *grid.caption])))


def _test_sets(entries: Sequence[Entry], redact: Redactor) -> Iterator[str]:
    """Yield a caption for each test set: its file, its size, and what all its rows share in how they were made."""
    by_set = defaultdict(list)
    for entry in entries:
        for part in entry.scored:
            by_set[part.digest].append((part, _conditions(entry, part)))
    for rows in by_set.values():
        part, conditions = rows[-1]
        shared = [one for one in conditions if all(one in others for _, others in rows)]
        facts = [part.file, f"{count:,} examples" if (count := part.metrics.get("examples")) else "", *shared]
        if any(facts):
            yield f"{part.name or '-'.join(part.languages) or 'Test set'}: {', '.join(filter(None, facts))}."


def _conditions(entry: Entry, part: Scored) -> list[str]:
    """Say how an evaluation decoded, and whether it quantized the weights."""
    beams, bits = entry.settings.get("generation.num_beams", 1), entry.settings.get("model.quantization")
    how = f"{beams} beams" if beams > 1 else "greedy decoding"
    how = "sampling" if entry.settings.get("generation.do_sample") else how
    return [how] * bool(part.languages) + [f"this model in {bits}"] * (bits not in (None, "none"))


def _stage(run: Run, spec: PlannedSpec | None, earlier: PlannedSpec | None) -> Iterator[str]:
    """Yield one run's part of "How it was made": a heading, a table of facts, and its command."""
    if spec is None:
        yield from (f"### {_text(run.id)}", "This run's folder is gone.")
        return
    redact = Redactor(run, spec)
    yield f"### {_text(redact(f'{spec.name}: {run.id}' if spec.name else run.id))}"
    facts = {name: columns.plain(value) for name, value in _facts(run, spec, earlier, redact) if value is not None}
    yield markdown_grid(Grid("", [Column("", list(facts))], [Column("", list(facts.values()))]))
    yield _fenced("sh", command_of(spec, redact))


def _adapter_keys(spec: PlannedSpec, earlier: PlannedSpec | None) -> tuple[str, ...]:
    """Return the `peft` keys that had an effect. A run that trained an adapter further did not choose its shape."""
    if spec.peft.method == "none":
        return ()
    took_adapter = "base" in spec.fingerprints or (earlier and earlier.action.trains and earlier.peft.method != "none")
    return ("peft.method",) if took_adapter else ("peft.method", *_ADAPTER_SETTINGS)


def _facts(run: Run, spec: PlannedSpec, earlier: PlannedSpec | None, redact: Redactor) -> Iterator[tuple[str, Any]]:
    """Yield the (label, value) rows of a run's table. The caller leaves out those whose value is None."""
    if spec.action.trains and "data" in spec.action.reads and not spec.data.random_examples:
        parts = Mixture(spec.data).parts.values()
        kinds = (f"{one.source_lang}-{one.target_lang}" if one.task == "translation" else one.task for one in parts)
        files = (" and ".join(redact(list(part.inputs))) for part in parts)
        yield "data", "; ".join(f"{name} ({kind})" for name, kind in zip(files, kinds, strict=True))
    metrics, tree = run.metrics(), spec.model_dump(mode="json")
    yield from ((columns.heading(name), columns.cell(name, metrics)) for name in _RESULTS if name in metrics)
    for key in (*_SETTINGS, *_adapter_keys(spec, earlier)):
        yield key, None if spec.action.ignores(key.partition(".")[0]) or not spec.action.trains else keys.get(tree, key)
    spent, placement = cost.spent(run, spec), spec.placement
    count = placement.nodes * placement.gpus_per_node if had_gpu(run, spec) else placement.ranks
    yield "hardware", f"{count} × {', '.join(names)}" if (names := device_names(run)) else None
    yield "hours", columns.rounded(spent.get("hours", 0), 3)
    yield "GPU-hours", columns.rounded(spent.get("gpu_hours", 0) if had_gpu(run, spec) else 0, 3)
    started: dict[str, Any] = next(filter(None, (attempt.read("started") for attempt in reversed(run.attempts()))), {})
    versions = started.get("versions", {})
    yield "software", ", ".join(f"{name} {versions[name]}" for name in _LIBRARIES if name in versions) or None
