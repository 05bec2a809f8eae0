"""Chooses the processes that run a model: this one, one for each GPU, or Ray's."""

import os
import subprocess
from collections.abc import Callable, Generator, Iterable
from functools import partial
from importlib.util import find_spec

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, Models
from vlm_pipeline.runs.executors.local import run_local
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.runs.state import RunSettings, model_settings
from vlm_pipeline.runtime.devices import CUDA, choose_provider
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.tasks.base import Numbered, Outcome, Task


class Dispatcher:
    def __init__(
        self, model: ModelOptions, options: RunnerOptions, note: Callable[[str], None], pool: ModelPool | None = None
    ) -> None:
        if options.runner == "ray" and not (find_spec("ray") and find_spec("pyarrow")):
            raise InputError("[[runner=ray]] needs Ray Data. Install this package's `ray` extra.")
        if options.cuda_visible_devices is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = options.cuda_visible_devices.replace(" ", "")
        self._model = model
        self._options = options
        self._note = note
        self._pool = pool

    def settings(self) -> RunSettings:
        with terminal_progress() as progress:
            return model_settings(self._model, progress)

    def run(self, task: Task, items: Iterable[Numbered]) -> Generator[Outcome, None, None]:
        """One outcome for each task, in any order."""
        if self._options.runner == "ray":
            from vlm_pipeline.runs.executors.ray_data import run_on_ray

            yield from run_on_ray(self._model, self.settings(), self._options, task, items, self._note)
        elif len(gpus := self._gpus()) > 1:
            from vlm_pipeline.runs.executors.replicas import run_replicas

            yield from run_replicas(partial(Models, self._model), gpus, task, items)
        else:
            with Models(self._model, self._pool) as models:
                yield from run_local(models, task, items)

    def _gpus(self) -> list[str]:
        wanted = self._options.tensor_parallel_size or 1
        if wanted == 1 and not self._options.cuda_visible_devices:
            return []
        gpus = visible_gpus()[:wanted] if choose_provider(self._model.device) == CUDA else []
        if not gpus:
            self._note(
                "No CUDA GPU is in use, so one replica runs, whatever [[tensor_parallel_size]] and the GPU list say."
            )
        elif wanted > 1:
            self._note(
                f"[[tensor_parallel_size]] {wanted}: the model is not split. "
                f"A whole replica runs on each of the visible GPUs {', '.join(gpus)}."
            )
        return gpus


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return listed.replace(",", " ").split()
