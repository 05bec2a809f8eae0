"""Questions from a file: the answer to each record."""

from dataclasses import dataclass
from functools import cached_property

from vlm_pipeline.answers import Answer
from vlm_pipeline.messages import Prompt, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import chat_prompt, user_message
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.tasks.base import ASSESSMENTS, Item, Requests, Row, Task, TaskResult, assessment, check_options
from vlm_pipeline.tasks.options import RecordOptions


@dataclass(frozen=True)
class Answering(Task):
    """Answers the question of each record."""

    command = "batch"

    options: RecordOptions
    image_options: ImageOptions
    generation: GenerationOptions

    def check(self, models: Models, item: Item) -> None:
        check_options(models, item, self.image_options, self._prompt(models.pipeline, Item({}, "Hi")), self.generation)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        prompt = requests.read(lambda: self._prompt(requests.pipeline, item))
        answer = requests.collect(stream_answer(requests.models, prompt, self.generation))
        return TaskResult(self._row(item, answer), answer.notes, answer.finish_reason != "stop")

    def _prompt(self, pipeline: Pipeline, item: Item) -> Prompt:
        if self.options.raw:
            return RawPrompt(item.prompt)
        question = user_message(pipeline, item.prompt, item.images, AttachmentOptions(), self.image_options)
        return chat_prompt(self.options.system, (), question)

    def _row(self, item: Item, answer: Answer) -> Row:
        tagged = f"<s>{answer.text}{'</s>' if answer.finish_reason == 'stop' else ''}"
        row: Row = {"output": answer.text if self.options.output_style == "plain" else tagged}
        # A record's own `confidence` keeps its name, as it did before rows had one.
        found = assessment(answer, self.options.review_below)
        return row | {f"output_{name}" if name in item.fields else name: value for name, value in found.items()}

    def identity(self, row: Row) -> object:
        """A record is known by all of its own fields."""
        ignored = self._ignored_keys
        if ignored.isdisjoint(row):
            return row
        own = {key: value for key, value in row.items() if key not in ignored}
        # The run's notes are a list, and go by another name if the record has notes of its own.
        if "notes" in own and "output" in row and "output_notes" not in row and isinstance(own["notes"], list):
            del own["notes"]
        return own

    @cached_property
    def result_keys(self) -> frozenset[str]:
        """The fields that a record must give up to its result."""
        return frozenset(("output", "error", "probability") if self.generation.choices else ("output", "error"))

    @cached_property
    def _ignored_keys(self) -> frozenset[str]:
        return self.result_keys | {*ASSESSMENTS, *(f"output_{name}" for name in (*ASSESSMENTS, "notes"))}
