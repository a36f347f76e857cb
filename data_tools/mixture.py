"""Look up the task, languages and prompt of each source of a spec's data."""

from batchyard.data_tools import inputs
from batchyard.data_tools.examples import Example
from batchyard.spec.data import DataSpec, Input, PromptSpec, SourceSpec


class Mixture:
    """Each source's settings, by an example's origin. Validation files have no origin, and use the top-level keys."""

    def __init__(self, data: DataSpec) -> None:
        self._data, names = data, inputs.source_names(data)
        self.parts = {name: _alone(source, data) for name, source in zip(names, data.all_sources, strict=True)}
        self._prompts = {name: source.prompt for name, source in zip(names, data.sources or (), strict=False)}

    @property
    def tasks(self) -> set[str]:
        return {part.task for part in self.parts.values()}

    def data_of(self, origin: str) -> DataSpec:
        return self.parts.get(origin, self._data)

    def task_of(self, example: Example) -> str:
        return self.parts.get(example.origin, self._data).task

    def uses_chat_template(self, prompt: PromptSpec) -> bool:
        return "chat" in self.tasks or any(self.prompt_of(name, prompt).chat_template for name in self.parts)

    def prompt_of(self, origin: str, shared: PromptSpec) -> PromptSpec:
        """Return a planned source's prompt."""
        return self._prompts.get(origin) or shared

    def languages_of(self, example: Example) -> tuple[str, str]:
        """Return the languages that an example is translated from and into."""
        data = self.data_of(example.origin)
        return (data.target_lang, data.source_lang) if example.backward else (data.source_lang, data.target_lang)

    def data_of_set(self, name: str) -> DataSpec:
        """Return the source of a test set, which is named after its source if there are several, then its direction."""
        first = next(iter(self.parts.values()), self._data)
        return self.parts.get(name) or self.parts.get(name.rpartition(" ")[0]) or first

    def languages_of_set(self, name: str) -> tuple[str, str]:
        """Return the languages that a test set is translated from and into."""
        data = self.data_of_set(name)
        is_backward = data.both_directions and name.endswith(f"{data.target_lang}-{data.source_lang}")
        return (data.target_lang, data.source_lang) if is_backward else (data.source_lang, data.target_lang)


def _alone(source: SourceSpec, data: DataSpec) -> DataSpec:
    """Return the data as if this source were all of it."""
    own = source.model_dump(include={"task", "source_lang", "target_lang"}, exclude_none=True)
    task = own.get("task", data.task)
    # A key that is for pairs leaves the other sources alone.
    own |= {"both_directions": False} if task not in ("translation", "auto") else {}
    own |= {"max_length_ratio": None} if task == "text" else {}
    return data.model_copy(update={key: getattr(source, key) for key in Input.model_fields} | own | {"sources": None})
