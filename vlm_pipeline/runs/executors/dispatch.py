"""Chooses the processes that run a model: this one, one for each GPU, or Ray's."""

import os
import subprocess
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.items import Numbered, Outcome
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.runs.settings import RunSettings, model_settings, named_model_settings
from vlm_pipeline.runtime.devices import CUDA, choose_provider
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.tasks.base import Task


class Dispatcher:
    """Runs a task where the options say, and loads the models itself."""

    def __init__(self, model: ModelOptions, options: RunnerOptions, pool: ModelPool | None = None) -> None:
        if options.runner == "ray" and not (find_spec("ray") and find_spec("pyarrow")):
            raise InputError("[[runner=ray]] needs Ray Data. Install this package's `ray` extra.")
        if options.cuda_visible_devices is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = options.cuda_visible_devices.replace(" ", "")
        self._model = model
        self._options = options
        self._pool = pool

    def settings(self, task: Task) -> RunSettings:
        if task.needs_model or "model" in self._model.changed():
            return self._identify()
        return named_model_settings(self._model)

    def run(self, task: Task, items: Iterable[Numbered], stop: Future[None]) -> Generator[Outcome, None, None]:
        """Yield each item's result, in any order. Other processes are stopped when the generator is closed."""
        if self._options.runner == "ray":
            from vlm_pipeline.runs.executors.ray_data import run_on_ray

            yield from run_on_ray(self._model, self._identify(), self._options, task, items)
        elif len(gpus := self._gpus()) > 1:
            from vlm_pipeline.runs.executors.replicas import run_replicas

            yield from run_replicas(partial(Models, self._model), gpus, task, items)
        else:
            with Models(self._model, self._pool) as models:
                yield from LocalExecutor(models).run(task, items, stop)

    def _identify(self) -> RunSettings:
        with terminal_progress() as progress:
            return model_settings(self._model, progress)

    def _gpus(self) -> list[str]:
        wanted = self._options.tensor_parallel_size or 1
        if wanted == 1 and not self._options.cuda_visible_devices:
            return []
        gpus = visible_gpus()[:wanted] if choose_provider(self._model.device) == CUDA else []
        if not gpus:
            notify(
                "No CUDA GPU is in use, so one replica runs, whatever [[tensor_parallel_size]] and the GPU list say."
            )
        elif wanted > 1:
            notify(
                f"[[tensor_parallel_size]] {wanted}: the model is not split. "
                f"A whole replica runs on each of the visible GPUs {', '.join(gpus)}."
            )
        return gpus


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return listed.replace(",", " ").split()
