"""Runs are killed at random points, with edits to their outputs and sources between tries."""

import csv
import io
import json
import os
import random
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from PIL import Image

from tests.runs.test_reading import book, said
from tests.scripted import scripted_pipeline
from tests.tasks.read.pages import scripted_reader
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.export.documents import TranscriptFiles
from vlm_pipeline.runs.export.sidecars import Sidecars
from vlm_pipeline.runs.export.tables import row_file
from vlm_pipeline.runs.inputs.pages import page_items
from vlm_pipeline.runs.run import Run
from vlm_pipeline.runs.store import Store
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.caption.task import Captioning
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.task import Reading

SEEDS = int(os.environ.get("VLM_TEST_SEEDS", "4"))
TRIES = 10


class Killed(BaseException):
    pass


class Killable:
    def run_until_killed(self, step, overwrite=False):
        """The disk is put back as it was at that step, so nothing that the run does on its way out counts."""
        steps, here, snapshot = count(), Path.cwd(), Path.cwd().with_name("snapshot")

        def stepping(function):
            def call(*arguments):
                if next(steps) == step:
                    shutil.copytree(here, snapshot, ignore=shutil.ignore_patterns("*lock"))
                    raise Killed
                return function(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            patch.setattr(Store, "transaction", stepping(Store.transaction))
            patch.setattr(Path, "replace", stepping(Path.replace))
            self.run(overwrite)
        if snapshot.exists():
            for path in here.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for path in snapshot.iterdir():
                path.rename(here / path.name)
            snapshot.rmdir()


class Folder(Killable):
    """A folder of pictures with its outputs, and what they must end up holding."""

    def __init__(self, output, has_sidecars, chance):
        self.output, self.has_sidecars, self.chance = output and Path(output), has_sidecars, chance
        self.shades, self.row_edits, self.sidecar_edits = {}, {}, {}
        self.prefix, self.clock = "", count(1)
        Path("in").mkdir()
        for _ in range(3):
            self.add_picture()

    def run(self, overwrite=False):
        task = Captioning(CaptionOptions(prompt="{name}", prefix=self.prefix), ImageOptions(), GenerationOptions())
        exporters = ([row_file(self.output)] if self.output else []) + ([Sidecars()] if self.has_sidecars else [])
        executor = LocalExecutor(Models.of(scripted_pipeline()), at_once=1)
        return list(Run(task, page_items("in", None), executor, exporters, overwrite=overwrite))

    def add_picture(self):
        self.replace_picture(f"{len(self.shades):02}")

    def replace_picture(self, name=None):
        name, time = name or self.chance.choice(list(self.shades)), next(self.clock)
        self.shades[name] = time
        Image.new("L", (8, 8), time).save(f"in/{name}.jpg", quality=100)
        os.utime(f"in/{name}.jpg", (time, time))

    def change_prefix(self):
        self.prefix = f"p{next(self.clock)}"

    def edit_sidecar(self):
        name = self.chance.choice(list(self.shades))
        self.sidecar_edits[name] = f"mine {next(self.clock)}."
        Path(f"in/{name}.txt").write_text(self.sidecar_edits[name])

    def edit_row(self):
        rows = self.rows()
        if not rows:
            return
        row = self.chance.choice(rows)
        row["caption"] = self.row_edits[Path(row["path"]).stem] = f"mine {next(self.clock)}."
        with self.output.open("w", encoding="utf-8", newline="") as file:
            if self.output.suffix == ".csv":
                csv.writer(file).writerows([rows[0], *(each.values() for each in rows)])
            else:
                file.writelines(f"{json.dumps(each)}\n" for each in rows)

    def rows(self):
        text = self.output.read_text("utf-8-sig") if self.output.exists() else ""
        return list(
            csv.DictReader(io.StringIO(text)) if self.output.suffix == ".csv" else map(json.loads, text.splitlines())
        )

    def change_something(self):
        changes = [self.add_picture, self.replace_picture, self.change_prefix]
        changes += [self.edit_row] * 2 * bool(self.output) + [self.edit_sidecar] * self.has_sidecars
        self.chance.choice(changes)()

    def model_caption(self, name):
        return f"{self.prefix} {','.join([str(self.shades[name])] * 3)} {name}".strip()


class Shelf(Killable):
    """Documents of two pages with their transcripts, and what those must end up holding."""

    def __init__(self, chance):
        self.chance, self.clock = chance, count(1)
        self.texts, self.edits = {}, {}
        Path("out").mkdir()
        for _ in range(2):
            self.add_document()

    def run(self, overwrite=False):
        executor = LocalExecutor(Models.of(scripted_reader().pipeline), at_once=1)
        files = TranscriptFiles(Path("out"), "markdown")
        return list(Run(Reading(ReadOptions()), page_items("in", None), executor, [files], overwrite=overwrite))

    def add_document(self):
        self.replace_document(f"{len(self.texts):02}")

    def replace_document(self, name=None):
        name, time = name or self.chance.choice(list(self.texts)), next(self.clock)
        words = f"part {time}a", f"part {time}b"
        self.texts[name] = said(*words)
        book(f"in/{name}.pdf", *words)
        os.utime(f"in/{name}.pdf", (time, time))

    def edit_transcript(self):
        name = self.chance.choice(list(self.texts))
        self.edits[name] = f"mine {next(self.clock)}."
        Path(f"out/{name}.md").write_text(self.edits[name])

    def transcripts(self):
        return {path.stem: path.read_text() for path in Path("out").glob("*.md")}


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "work" / "home"))
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=[("out.jsonl", True), ("out.csv", False), (None, True)], ids=["jsonl", "csv", "sidecars"])
def outputs(request, work):
    return request.param


@pytest.mark.posix
@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_item_ends_up_there_once_and_each_edit_is_kept(outputs, seed):
    chance = random.Random(seed)
    folder = Folder(*outputs, chance)
    for _ in range(TRIES):
        folder.run_until_killed(chance.randrange(90))
        if folder.output:
            paths = [row["path"] for row in folder.rows()]
            assert len(paths) == len(set(paths))
        for _ in range(chance.randrange(3)):
            folder.change_something()
    folder.run()

    expected = {name: folder.row_edits.get(name) or folder.model_caption(name) for name in folder.shades}
    if folder.output:
        assert [Path(row["path"]).stem for row in folder.rows()] == list(expected)
        for row, (name, caption) in zip(folder.rows(), expected.items(), strict=True):
            # A sidecar that was there before its row was made stands in for the model.
            assert row["caption"] in (caption, folder.row_edits.get(name) or folder.sidecar_edits.get(name))
    if folder.has_sidecars:
        assert {path.stem: path.read_text() for path in Path("in").glob("*.txt")} == expected | folder.sidecar_edits
    assert all(outcome.is_kept for outcome in folder.run())


@pytest.mark.posix
@pytest.mark.parametrize("seed", range(SEEDS))
def test_an_overwrite_replaces_everything_and_leaves_a_copy_of_each_edit(outputs, seed):
    chance = random.Random(seed)
    folder = Folder(*outputs, chance)
    folder.run()
    for edit in [folder.edit_row] * bool(folder.output) + [folder.edit_sidecar] * folder.has_sidecars:
        edit()
    for _ in range(3):
        folder.run_until_killed(chance.randrange(70), overwrite=True)
    folder.run(overwrite=True)

    expected = list(map(folder.model_caption, folder.shades))
    if folder.output:
        assert [row["caption"] for row in folder.rows()] == expected
    if folder.has_sidecars:
        assert [path.read_text() for path in sorted(Path("in").glob("*.txt"))] == expected
    copies = "".join(path.read_text() for path in (*Path().glob("out.old*"), *Path().glob("in/.vlm-old/*")))
    assert all(edit in copies for edit in (*folder.row_edits.values(), *folder.sidecar_edits.values()))


@pytest.mark.posix
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_each_transcript_ends_up_whole_and_current_or_as_it_was_edited(work, seed):
    chance = random.Random(seed)
    shelf = Shelf(chance)
    for _ in range(TRIES // 2):
        shelf.run_until_killed(chance.randrange(50))
        chance.choice([shelf.add_document, shelf.replace_document, shelf.edit_transcript])()
    shelf.run()
    assert shelf.transcripts() == shelf.texts | shelf.edits

    for _ in range(2):
        shelf.run_until_killed(chance.randrange(60), overwrite=True)
    shelf.run(overwrite=True)
    assert shelf.transcripts() == shelf.texts
    assert set(shelf.edits.values()) <= {path.read_text() for path in Path("out/.vlm-old").glob("*")}
