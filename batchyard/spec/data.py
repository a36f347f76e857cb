"""The examples, and the prompt that wraps them."""

from typing import Annotated, Literal

from pydantic import Field

from batchyard.spec.section import Count, Fraction, Section, Text

# Giving one input on the command line clears all of these.
INPUT_KEYS = ("path", "source", "target")


class DataSpec(Section):
    task: Literal["translation", "text"] = "translation"
    path: Text | None = None
    source: Text | None = None
    target: Text | None = None
    source_lang: Text = "en"
    target_lang: Text = "hr"
    max_length: Count = 512
    max_examples: Count | None = None
    # A share of the examples, one file, or two line-aligned files.
    validation: Annotated[Fraction | Text | list[Text], Field(union_mode="left_to_right")] = 0.05

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in (self.path, self.source, self.target) if name)

    @property
    def validation_inputs(self) -> tuple[str, ...]:
        if isinstance(self.validation, list):
            return tuple(self.validation)
        return (self.validation,) if isinstance(self.validation, str) else ()


class PromptSpec(Section):
    """`templates` are read from the file `name` when the run is planned, unless they are given."""

    name: Text = "translate"
    language: Text = "en"
    templates: list[str] | None = None
