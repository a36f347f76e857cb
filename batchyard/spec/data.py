"""The examples, and the prompt that wraps them."""

import codecs
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from batchyard.spec.section import Count, Fraction, NonNegative, Number, Positive, Section, Text, Whole

INPUT_KEYS = ("path", "source", "target")
Task = Literal["auto", "translation", "text", "completion", "chat"]


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not an encoding; some are utf-8, windows-1250 and iso-8859-2") from None
    return codecs.lookup(name).name


def _by_name(prompt: Any) -> Any:
    return {"name": prompt} if isinstance(prompt, str) else prompt


class PromptSpec(Section):
    name: Text = "translate"
    """The file of templates: a name in `prompts/`, or a path."""
    language: Text = "en"
    """The language that the instruction is written in."""
    templates: list[str] | None = None
    """The templates themselves. Unset: read from `name` when the run is planned."""
    backward_templates: list[str] | None = None
    """The templates for translating in the other direction. Unset: read from `name`."""
    language_names: dict[str, Text] | None = None
    """What the templates call each language, by its tag. Looked up when the run is planned, unless given."""
    variants: Literal["random", "first"] = "random"
    """Whether each example draws one of several templates, or takes the first."""
    seed: Whole = 0
    """The seed for drawing templates and few-shot examples."""
    shots: Whole = 0
    """How many few-shot examples come before each prompt."""
    examples: Text | None = None
    """The file that the few-shot examples are drawn from. Unset: they are taken out of the data."""
    shot_pairs: list[tuple[str, str]] | None = None
    """The few-shot examples themselves. Unset: drawn when the run is planned."""
    chat_template: bool = False
    """Put the prompt into the model's own chat template."""
    system: Text | None = None
    """The system message for a conversation that has none."""


class Input(Section):
    """One corpus: where it is, and how to read it."""

    path: Text | None = None
    """A file, a folder, a glob, an archive, a Hub id, `sample:NAME`, or `run:RUN` for what that run held out."""
    source: Text | None = None
    """The source side of two line-aligned files."""
    target: Text | None = None
    """The target side of two line-aligned files."""
    columns: Annotated[list[Text], Field(min_length=1, max_length=3)] | None = None
    """The columns to read, by name, or from 1 if there is no header. Preferences have prompt, chosen and rejected."""
    encoding: Annotated[Text, AfterValidator(_check_encoding)] | None = None
    """The encoding of files that are not UTF-8. Unset: it is guessed."""
    subset: Text | None = None
    """The configuration of a dataset on the Hub or from `save_to_disk`; of `run:RUN`, one of its sources."""
    split: Text | None = None
    """The split of a dataset on the Hub or from `save_to_disk`."""
    top: Count | None = None
    """Keep this many of MaCoCu's best pairs."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in (self.path, self.source, self.target) if name)


class SourceSpec(Input):
    name: Text | None = None
    """What the source is called in messages and results."""
    weight: Positive | None = None
    """The source's share of the training examples, relative to the other sources."""
    task: Task | None = None
    """The kind of examples that the source holds. Unset: `data.task`. `auto` goes by its own columns."""
    source_lang: Text | None = None
    """The language to translate from. Unset: `data.source_lang`."""
    target_lang: Text | None = None
    """The language to translate into. Unset: `data.target_lang`."""
    prompt: Annotated[PromptSpec | None, BeforeValidator(_by_name)] = None
    """The keys in which the source's prompt differs from `prompt`, or only a prompt's name."""

    @property
    def is_own_kind(self) -> bool:
        return bool(self.task or self.source_lang or self.target_lang or self.prompt)


class PreferencesSpec(Section):
    """How a generation run's outputs become preference pairs: for each source, the best against the worst."""

    metric: Text | None = None
    """The metric that ranks the outputs. Unset: the first that the generation run scored."""
    with_reference: bool = False
    """Rank the reference translation with the outputs."""
    min_margin: NonNegative = 0
    """Leave out a pair whose scores differ by less."""


class DataSpec(Input):
    task: Task = "auto"
    """The kind of examples that the data holds. `auto` goes by the columns."""
    sources: Annotated[list[SourceSpec], Field(min_length=1)] | None = None
    """Several corpora to mix, or several test sets."""
    random_examples: Count | None = None
    """Train on this many blocks of random tokens, and read no file."""
    source_lang: Text = "en"
    """The tag of the language to translate from. It finds the column, and names the language in the prompt."""
    target_lang: Text = "hr"
    """The tag of the language to translate into. It finds the column, and names the language in the prompt."""
    optional_target: bool | None = None
    """Also read sources and prompts that have no target, as `action=generation` does."""
    preferences: PreferencesSpec | None = None
    """Read a chosen and a rejected reply for each prompt, as `action=preference` does."""
    both_directions: bool = False
    """Use every pair both ways."""
    max_length: Count | None = None
    """The most tokens in an example. Longer ones are left out and counted. Unset: the model's positions. Running
    text is cut into blocks of this length, or of 512."""
    max_examples: Count | None = None
    """Read only this many examples from the start of each source."""
    deduplicate: bool = False
    """Leave out exact repeats."""
    max_length_ratio: Annotated[float, Field(ge=1), Number] | None = None
    """Leave out pairs in which one side is over this many times as long as the other."""
    validation: Annotated[Fraction | Text | list[Text], Field(union_mode="left_to_right")] = 0.05
    """What to validate on: a share of the examples, one file, two line-aligned files, or 0 for nothing."""
    exclude: list[Text] | Text | None = None
    """Test sets whose sentences are kept out of the training data."""

    @property
    def block_length(self) -> int:
        return self.max_length or 512

    @property
    def all_sources(self) -> list[SourceSpec]:
        """The sources, each with the reading keys of `data` that it does not set itself."""
        shared = {key: getattr(self, key) for key in Input.model_fields}
        if self.sources is None:
            return [SourceSpec(**shared)]
        shared |= dict.fromkeys(INPUT_KEYS)
        return [SourceSpec(**shared | source.model_dump(exclude_none=True)) for source in self.sources]

    @property
    def is_mixed(self) -> bool:
        """Whether some source has a task, a language or a prompt of its own."""
        return any(source.is_own_kind for source in self.sources or ())

    @property
    def validation_inputs(self) -> tuple[str, ...]:
        if isinstance(self.validation, list):
            return tuple(self.validation)
        return (self.validation,) if isinstance(self.validation, str) else ()

    @property
    def validation_source(self) -> SourceSpec | None:
        if not (names := self.validation_inputs):
            return None
        places: dict[str, Any] = {"path": names[0]} if len(names) == 1 else {"source": names[0], "target": names[1]}
        return SourceSpec(**places, columns=self.columns, encoding=self.encoding, subset=self.subset)

    @property
    def excluded_sources(self) -> list[SourceSpec]:
        names = [self.exclude] if isinstance(self.exclude, str) else self.exclude or []
        return [SourceSpec(path=name, subset=self.subset) for name in names]

    def names_any(self, run_ids: Collection[str]) -> bool:
        """Tell whether any input is the data of one of these runs."""
        names = (name for source in self.read_sources for name in source.inputs) if run_ids else ()
        return any(name.startswith("run:") and name.removeprefix("run:") in run_ids for name in names)

    @property
    def read_sources(self) -> list[SourceSpec]:
        """All the sources that are read: those of the data, the validation files and the excluded test sets."""
        found = (*self.all_sources, self.validation_source, *self.excluded_sources)
        return [] if self.random_examples else [source for source in found if source]
