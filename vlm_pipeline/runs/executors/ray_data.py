"""Runs a task on Ray Data, with one model in each actor.

Ray's own retry waits for a dead actor to come back, which is never if its machine is gone and the others are full.
So a death ends the round, and the next round spreads what is left over the machines that are left.
"""

import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from vlm_pipeline.errors import InputError, ModelError, VlmError, notify
from vlm_pipeline.models.resolver import absolute_name
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.executors.ray_session import ray_session
from vlm_pipeline.runs.items import Numbered, Outcome, batches
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.runs.settings import RunSettings, model_settings
from vlm_pipeline.runtime.cores import core_count
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.tasks.base import Task

MAX_FRUITLESS_ROUNDS = 3
CHUNK_ITEMS = 16  # unless --batch-size is given
CHUNKS_IN_FLIGHT = 2  # on each actor, so that one chunk's longest answer does not leave the decoder idle


class Pool(NamedTuple):
    actors: int
    cpus: int  # of each
    gpus: int


def run_on_ray(
    model: ModelOptions,
    settings: RunSettings,
    options: RunnerOptions,
    task: Task,
    items: Iterable[Numbered],
) -> Generator[Outcome, None, None]:
    """Yield results as their chunks finish."""
    left = dict(enumerate(map(pickle.dumps, batches(items, model.batch_size or CHUNK_ITEMS))))
    fruitless = 0
    with ray_session(options.ray_address):
        import ray

        while left:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            pool, before = plan_pool(nodes, model, options.tensor_parallel_size), len(left)
            notify(f"Replicas on Ray: {pool.actors}, each with {'a GPU' if pool.gpus else f'{pool.cpus} CPU(s)'}.")
            try:
                for number, outcomes in _round(left, pool, (_with_absolute_paths(model), settings, task)):
                    if left.pop(number, None) is not None:
                        yield from outcomes
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                fruitless = fruitless + 1 if len(left) == before else 0
                if fruitless == MAX_FRUITLESS_ROUNDS:
                    raise VlmError(
                        f"Ray's workers keep failing: {cause} Check that each has vlm and enough memory, "
                        "then run the same command again."
                    ) from error
                notify("A Ray worker was lost. Its items go to the others.")
                # What was in flight goes last, in case one of its files is what kills workers.
                for number in list(islice(left, pool.actors * CHUNKS_IN_FLIGHT)):
                    left[number] = left.pop(number)


def plan_pool(nodes: list[dict[str, float]], model: ModelOptions, most: int | None) -> Pool:
    """An actor for each GPU, or else for each --threads CPUs, or else for each machine."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and model.device in ("auto", "cuda"):
        return Pool(min(gpus, most or gpus), 0, 1)
    if model.device == "cuda":
        raise InputError("The Ray cluster has no GPU. Add a node that has one, or use [[device=cpu]].")
    sizes = [size for node in nodes if (size := int(node.get("CPU", 0)))]
    cpus = model.threads or min(sizes, default=1)
    if not (actors := sum(size // cpus for size in sizes)):
        raise InputError(f"No node of the Ray cluster has {cpus} CPU(s). Lower [[threads]], or add a node.")
    return Pool(min(actors, most or actors), cpus, 0)


def _round(chunks: dict[int, bytes], pool: Pool, arguments: tuple[Any, ...]) -> Iterator[tuple[int, list[Outcome]]]:
    import ray.data

    blocks = [{"number": number, "data": data} for number, data in chunks.items()]
    actors = min(pool.actors, len(blocks))
    answered = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
        _Actor,
        fn_constructor_args=(*arguments, pool.cpus),
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1,  # so that work starts though another job holds part of the cluster
            initial_size=actors,
            max_size=actors,
            max_concurrent_calls_per_actor=CHUNKS_IN_FLIGHT,
            max_tasks_in_flight_per_actor=CHUNKS_IN_FLIGHT,
            enable_true_multi_threading=True,
        ),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_restarts=0,
    )
    # Batching or prefetching would hold finished rows back from the disk.
    for block in answered.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
        for row in block.to_pylist():
            if isinstance(outcomes := pickle.loads(row["data"]), VlmError):
                raise outcomes
            yield row["number"], outcomes


def _with_absolute_paths(model: ModelOptions) -> ModelOptions:
    """Workers start in another folder."""
    paths = {name: value.absolute() for name, value in model.changed().items() if isinstance(value, Path)}
    return ModelOptions.of(model.as_keywords() | paths | {"model": absolute_name(model.model)})


class _Actor:
    """Errors for the user travel as values, since Ray would wrap them in its tracebacks."""

    def __init__(self, model: ModelOptions, settings: RunSettings, task: Task, cpus: int) -> None:
        self._task = task
        self._loaded: Models | VlmError
        try:
            if changed := settings.difference(model_settings(model, silent)):
                raise ModelError(f"the run began with {changed}. Give all machines the same files and [[precision]].")
            self._loaded = Models(replace(model, threads=model.threads or min(cpus, core_count()) or None))
        except VlmError as error:
            self._loaded = _load_failure(error)

    def __call__(self, block: Any) -> Any:
        import pyarrow as pa

        answers = [pickle.dumps(self._answer(pickle.loads(data))) for data in block["data"].to_pylist()]
        return pa.table({"number": block["number"], "data": answers})

    def _answer(self, items: list[Numbered]) -> list[Outcome] | VlmError:
        if isinstance(self._loaded, VlmError):
            return self._loaded
        try:
            return list(LocalExecutor(self._loaded).run(self._task, items))
        except ModelError as error:  # A model is loaded only when an item needs it.
            return _load_failure(error)
        except VlmError as error:
            return error


def _load_failure(error: VlmError) -> ModelError:
    return ModelError(f"A Ray worker cannot load the model: {error.template}")
