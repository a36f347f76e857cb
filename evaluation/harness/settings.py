"""The tasks to run, and the harness's options by its own names."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from batchyard.spec.section import Count, Positive, Text, Whole
from batchyard.spec.settings import Settings


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class LmEvalSpec(Settings):
    FILES = ("include_path",)
    FINGERPRINTED = {"include_path": "tasks"}

    tasks: Annotated[list[Text], BeforeValidator(_listed)] = []
    """Tasks, groups or tags, or patterns of them."""
    include_path: Text | None = None
    """A folder with tasks of your own, and the data files that they name."""
    num_fewshot: Whole | None = None
    """Examples shown before each question. Unset, each task's own number."""
    limit: Positive | None = None
    """At most so many examples of each task; below 1, that share of them."""
    batch_size: Count | Literal["auto"] = 1
    """With `auto`, the largest that fits."""
    apply_chat_template: bool = False
    """Put each question in the model's chat template, with any examples as earlier turns."""
    system_instruction: Text | None = None
    """Opens each prompt."""
    gen_kwargs: dict[str, Any] = {}
    """For the tasks that generate, such as `{max_gen_toks: 64}`."""
    log_samples: bool = False
    """Keep each example's prompt and answer in `lm_eval.json`."""
    confirm_run_unsafe_code: bool = False
    """Allow the tasks that execute what the model writes."""

    def needed_environments(self) -> set[str]:
        return {"harness"}

    def hub_datasets(self) -> list[tuple[str, str | None, str | None]]:
        from batchyard.evaluation.harness.tasks import tasks_here

        return [task.dataset for task in tasks_here(self.tasks, self.include_path) if task.is_on_hub]
