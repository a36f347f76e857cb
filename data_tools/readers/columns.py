"""Choose the columns of a record that make an example, and with them its task."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchyard.data_tools import format_1_languages
from batchyard.data_tools.examples import Example
from batchyard.data_tools.inputs import RUN_PREFIX
from batchyard.data_tools.languages import code_of, labels_for
from batchyard.data_tools.readers import conversations, format_1, generations, preferences
from batchyard.data_tools.readers.conversations import text_of
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.data import Task
from batchyard.spec.errors import RunError

# A translation memory's first units may lack a language, so the columns are looked for in this many records.
_PATIENCE = 1000
# Not wholly empty, so that it is counted and not taken for a blank row.
_ONE_SIDED = Example("", "", messages=(("", ""),))


class Choice(NamedTuple):
    task: Task
    names: tuple[str, ...]


_ALPACA = ("instruction", "output")
_OTHER_KINDS = [
    Choice("completion", ("prompt", "completion")),
    Choice("chat", ("messages",)),
    Choice("chat", ("conversations",)),
    Choice("text", ("text",)),
    Choice("chat", _ALPACA),
]
# The other kinds of record that serve a task which is given.
_ALSO_READ = {"translation": ("completion", "chat"), "completion": ("translation",), "chat": ("completion",)}


def are_numbers(reading: Reading) -> bool:
    return bool(named := reading.source.columns) and all(name.isdigit() for name in named or ())


def _candidates_of(reading: Reading) -> list[Choice]:
    """List the sets of columns to look for, in order of preference."""
    task, languages = reading.data.task, (reading.data.source_lang, reading.data.target_lang)
    if reading.data.preferences:
        return [Choice(*found) for found in preferences.candidates(reading)]
    if named := tuple(reading.source.columns or ()):
        has_source = len(named) == 2 or reading.data.optional_target
        return [Choice(task if task != "auto" else "translation" if has_source else "text", named)]
    pairs = [languages, ("source", "target"), ("source_text", "target_text"), ("src", "tgt"), ("src", "trg")]
    # MaCoCu's target is always English.
    if "en" in (codes := [code_of(language) for language in languages]):
        pairs.append(("trg_text", "src_text") if codes[0] == "en" else ("src_text", "trg_text"))
    found = [Choice("translation", names) for names in pairs] + _OTHER_KINDS
    if reading.data.optional_target:
        alone = [Choice("translation", (name,)) for name in (languages[0], "source", "src", "text")]
        found = [one for one in found if one.task != "text"] + alone + [Choice("completion", ("prompt",))]
    if task == "auto":
        return found
    usable = [choice for kind in (task, *_ALSO_READ.get(task, ())) for choice in found if choice.task == kind]
    return [Choice(task, choice.names) for choice in usable]


def _matches(label: str, names: tuple[str, ...], reading: Reading) -> list[str]:
    """Return the columns that a label names: in any letter case, or else, for a language, by another spelling."""
    found = [name for name in names if name.strip().casefold() == label.strip().casefold()]
    if not found and label in (reading.data.source_lang, reading.data.target_lang):
        spelt_otherwise = format_1_languages.labels_for if reading.format_version == 1 else labels_for
        found = spelt_otherwise(label, names)
    return list(dict.fromkeys(found))


def choose(names: tuple[str, ...], reading: Reading) -> Choice | None:
    for task, labels in _candidates_of(reading):
        found = [_matches(label, names, reading) for label in labels]
        if all(found) and len({matches[0] for matches in found}) == len(labels):
            if several := next((matches for matches in found if len(matches) > 1), None):
                where = reading.source.path
                raise RunError(f"{where} has the columns {' and '.join(several)}. Name those to use as data.columns.")
            return Choice(task, tuple(matches[0] for matches in found))
    return None


def wanted(names: tuple[str, ...], reading: Reading) -> tuple[str, ...]:
    return choice.names if (choice := choose(names, reading)) else ()


def labels(reading: Reading) -> set[str]:
    """Return every name under which a column is looked for."""
    return {label for choice in _candidates_of(reading) for label in choice.names}


def has_a_side(names: tuple[str, ...], reading: Reading) -> bool:
    return any(_matches(label, names, reading) for choice in _candidates_of(reading) for label in choice.names)


def not_found(where: str, names: Iterable[str], reading: Reading) -> RunError:
    has = ", ".join(name.strip()[:40] for name in list(names)[:30]) or "(none)"
    needs = " and ".join(_candidates_of(reading)[0].names)
    return RunError(f"{where} has the columns {has}; it needs text under {needs}. Name others as data.columns.")


def flattened(records: Records, reading: Reading) -> Records:
    """Yield records with their columns at the top level: the Hub's corpora nest them under `translation`."""
    if reading.data.preferences:
        yield from records
        return
    for number, record in records:
        inner = record.get("translation")
        yield number, inner if isinstance(inner, dict) else generations.as_example(record)


def task_of(records: Records, reading: Reading) -> Task | None:
    for _, record in flattened(records, reading):
        if choice := choose(tuple(record), reading):
            if reading.data.preferences:
                return preferences.task_of(record, *choice)
            return "chat" if isinstance(record[choice.names[0]], list) else choice.task
        break
    return None


def examples(records: Records, where: str, reading: Reading) -> Iterator[Example]:
    """Yield each record's example. One that lacks a side has that side empty, for the corpus to count."""
    choices: dict[tuple[str, ...], Choice | None] = {}
    complete, seen, sides = False, dict[str, None](), dict[tuple[str, ...], tuple[str, ...]]()
    # What a run held out of each source is a subset of its file.
    subset = reading.source.subset if where.startswith(RUN_PREFIX) else None
    records = ((number, record) for number, record in records if record.get("set") == subset) if subset else records
    for count, (number, record) in enumerate(flattened(records, reading)):
        if pair := sides.get(names := tuple(record)):
            source, target = record[pair[0]], record[pair[1]]
            # The fast path for plain pairs, which are most records of a large corpus.
            if type(source) is type(target) is str:
                yield Example(source.strip(), target.strip())
                continue
        if names not in choices:
            found = choices[names] = choose(names, reading)
            is_plain = found and len(found.names) == 2 and not (_is_alpaca(found) or reading.data.preferences)
            if found and is_plain and found.task == "translation":
                sides[names] = found.names
            seen |= dict.fromkeys(names)
        if choice := choices[names]:
            complete = True
            try:
                if reading.data.preferences:
                    yield preferences.example_of(record, *choice, reading.data)
                    continue
                is_open = reading.data.optional_target and len(choice.names) == 1
                yield _example(*(_answered(record, choice) if is_open else (record, choice)), reading.format_version)
            except conversations.LeftOut as reason:
                reading.dropped[str(reason)] += 1
            except ValueError as error:
                raise RunError(f"{where}, record {number}, {error}.") from None
        elif has_a_side(names, reading) and (complete or count < _PATIENCE):
            yield _ONE_SIDED
        elif names:
            raise not_found(f"{where}, record {number},", names, reading)
    if seen and not complete:
        raise not_found(where, seen, reading)


def _is_alpaca(choice: Choice) -> bool:
    return choice.names[0].strip().lower() == _ALPACA[0] and choice.names[-1].strip().lower() == _ALPACA[1]


def _answered(record: dict[str, Any], choice: Choice) -> tuple[dict[str, Any], Choice]:
    """Add an empty target to a record that has only a source or a prompt."""
    name = choice.names[0]
    if not isinstance(turns := record[name], list):
        return record | {"": ""}, Choice(choice.task, (name, ""))
    reply = [{"role": "assistant", "content": ""}] * conversations.awaits_reply(turns)
    return record | {name: turns + reply}, choice


def _example(record: dict[str, Any], choice: Choice, format_version: int) -> Example:
    task, cells = choice.task, [record[name] for name in choice.names]
    if task == "text":
        return Example("", text_of(cells[0]).strip())
    if format_version == 1:
        return format_1.example_of(cells, task)
    if task != "translation":
        conversations.refuse_unwanted(record)
    if _is_alpaca(choice):
        turns = list(conversations.alpaca_turns(cells[0], cells[1], record))
    elif len(cells) == 1 or isinstance(cells[0], list):
        if len(cells) > 1 and task == "chat":
            cells[0] = conversations.context_turns(cells[0])
        turns = [turn for cell in cells if cell is not None for turn in (cell if isinstance(cell, list) else [cell])]
    elif task == "translation":
        return Example(text_of(cells[0]).strip(), text_of(cells[1]).strip())
    elif task == "chat":
        turns = [{"role": "user", "content": cells[0]}, {"role": "assistant", "content": cells[1]}]
    elif text_of(record.get("system")).strip():
        raise ValueError("has a system turn, which needs a chat template. Set data.task=chat")
    else:
        # The space between a prompt and its completion is the user's to choose.
        return Example(text_of(cells[0]), text_of(cells[1]))
    found = conversations.example_of(turns, {name: value for name, value in record.items() if name not in choice.names})
    if task == "chat":
        return found
    if found.details or [role for role, _ in found.messages] not in ([], ["assistant"], ["user", "assistant"]):
        roles = ", ".join(role for role, _ in found.messages[:6]) + ", with tools or reasoning" * bool(found.details)
        raise ValueError(f"has the turns {roles}, and a pair is one user's and one assistant's. Set data.task=chat")
    return Example(found.source.strip(), found.target.strip())
