"""The `lm_eval` section of a spec: the tasks to run, and the harness's options under their own names."""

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
    """The tasks, groups or tags to run. A name may be a pattern."""
    include_path: Text | None = None
    """A folder with tasks of your own, and the data files that they name."""
    num_fewshot: Whole | None = None
    """How many examples are shown before each question. By default, each task's own number."""
    limit: Positive | None = None
    """The most examples to use of each task. A value below 1 is a fraction of them."""
    batch_size: Count | Literal["auto"] = 1
    """Requests in one batch. With `auto`, the harness finds the largest that fits."""
    apply_chat_template: bool = False
    """Put each question in the model's chat template, with any examples as earlier turns."""
    system_instruction: Text | None = None
    """A system message to put at the start of each prompt."""
    gen_kwargs: dict[str, Any] = {}
    """Generation settings for the tasks that generate text, such as `{max_gen_toks: 64}`."""
    log_samples: bool = False
    """Keep each example's prompt and answer in `lm_eval.json`."""
    confirm_run_unsafe_code: bool = False
    """Allow the tasks that execute what the model writes."""

    def needed_environments(self) -> set[str]:
        return {"harness"}

    def hub_datasets(self) -> list[tuple[str, str | None, str | None]]:
        from batchyard.evaluation.harness.tasks import tasks_here

        return [task.dataset for task in tasks_here(self.tasks, self.include_path) if task.is_on_hub]
