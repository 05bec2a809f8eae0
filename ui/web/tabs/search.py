"""Search hits in a gallery, with the reason for each and a way to its original. Folders can be added to the index."""

import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.index import IndexReader
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.export.index import update_index
from vlm_pipeline.runs.rows import place_of
from vlm_pipeline.runs.run import Run
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.paths import as_path, expand_home
from vlm_pipeline.tasks.base import Row
from vlm_pipeline.tasks.search.index_file import IndexFile
from vlm_pipeline.ui.server.settings import host_name
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.settings import explain
from vlm_pipeline.ui.web.tabs.base import QUIET, Tab, View, invitation, lines, panel, status
from vlm_pipeline.ui.web.visitors import Work

HITS = 24
FAILURES_SHOWN = 5
EXAMPLE = "a cup of coffee"
_REASONS = {"print": "printed words", "caption": "caption", "picture": "what it shows"}


class SearchTab(Tab):
    """A visitor gets only files that are among the `hits` of their work. Each is known by its `picture`."""

    title = "Search"

    def build(self) -> None:
        self.shown = gr.Textbox(visible="hidden")  # The hit that this browser shows.
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                self.words = gr.Textbox(label="Words", placeholder="a red bus", submit_btn="Find")
                self.like = gr.File(label="Or a picture like it", height=140, elem_classes="drop")
                folder = gr.Textbox(label="Add a folder", submit_btn="Index", visible=self.site.is_local)
                self.stop_button = gr.Button("Stop", size="md")
            with gr.Column(scale=4, min_width=320):
                self.status = panel()
                self.empty, example = invitation("### Find a photo or a page\nBy what it shows, or the words on it.")
                with gr.Row(visible=False, elem_classes="snug") as self.results:
                    self.hits = gr.Gallery(show_label=False, columns=4, allow_preview=False, buttons=[], scale=3)
                    with gr.Column(scale=2, min_width=260):
                        self.about = panel()
                        with gr.Row(elem_classes="actions"):
                            original = gr.Button("Open the original", size="md")
                            similar = gr.Button("More like this", size="md")
        self.on([self.words.submit], self.find, [self.words])
        self.on([self.like.upload], self.find_like, [self.like], [self.like, self.words])
        self.on([example.click], self.try_example, [], [self.words])
        self.on([self.hits.select], lambda work, event: work.data.update(chosen=event.index), **QUIET)
        self.on([similar.click], self.find_similar, [self.shown], [self.words])
        self.offer_file(original, self.original, [self.shown], "target: '_blank'")
        self.on([folder.submit], self.add_folder, [folder])
        self.on([self.stop_button.click], Work.stop)

    def view(self, work: Work) -> View:
        hits, progress = work.data["hits"], work.memory.get("progress")
        doing = work.activity(f"Indexing, {progress.left:,} to go." if progress else "Working…")
        view = {
            self.status: status(work, doing if work.is_busy else work.data.get("summary", "")),
            self.empty: gr.update(visible=not hits),
            self.results: gr.update(visible=bool(hits)),
            self.stop_button: gr.update(interactive=work.is_busy),
        }
        if not hits:
            return view
        gallery = [(str(work.visitor.folder / hit["picture"]), _reason(hit)) for hit in hits]
        place = work.data["chosen"] % len(hits)
        return view | {
            self.hits: gr.update(value=gallery, selected_index=place),
            self.about: _about(hits[place]),
            self.shown: hits[place]["picture"],
        }

    def find(self, work: Work, words: str) -> None:
        self._search(work, words, None, in_samples=False)

    def find_like(self, work: Work, path: str) -> View:
        """The words go, or they would outweigh the picture."""
        self._search(work, "", {"path": path}, in_samples=False)
        return {self.like: None, self.words: ""}

    def find_similar(self, work: Work, picture: str) -> View:
        self._search(work, "", _hit(work, picture), work.data["in_samples"])
        return {self.words: ""}

    def try_example(self, work: Work) -> View:
        """The samples get an index of their own, so that they stay out of the owner's."""
        self._search(work, EXAMPLE, None, in_samples=True)
        return {self.words: EXAMPLE}

    def original(self, work: Work, picture: str) -> Path:
        """Return a copy of a hit's file, under an address of its own."""
        source = Path(as_path(_hit(work, picture)["path"]))
        try:
            return shutil.copyfile(source, work.visitor.new_path(source.name))
        except OSError as error:
            raise InputError(f"Cannot open {source}: {error.strerror}. Index its folder again.") from error

    def add_folder(self, work: Work, folder: str, request: Any) -> None:
        """A proxy on this machine would bring visitors from other machines."""
        index, path = self.site.index, expand_home(folder.strip())
        is_forwarded = any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
        is_here = host_name(request.headers.get("host", "")) in ("localhost", "127.0.0.1", "::1")
        if not (index and self.site.is_local and is_here) or is_forwarded:
            raise InputError("Folders can be added only on the server's own machine. Run `vlm index` there.")
        if not path.is_absolute():
            raise InputError("Give a folder's whole path on this machine, such as ~/Pictures.")
        self._start(work, index, lambda models: self._update(work, models, index, path))

    def _start(self, work: Work, index: Path, step: Callable[[Models], None]) -> None:
        with closing(IndexFile(index, create=not index.exists())) as file:
            work.start(self.site.pool, file.model_options(self.site.startup), step)

    def _update(self, work: Work, models: Models, index: Path, folder: Path) -> None:
        def follow(run: Run) -> None:
            work.memory["progress"] = run.progress
            work.on_stop(run.cancel)
            failures = [explain(outcome.row["error"]) for outcome in run if "error" in outcome.row]
            work.problem = "Stopped. Index it again to go on. " * run.is_cancelled + " ".join(failures[:FAILURES_SHOWN])
            work.memory.clear()

        models.embedder(models.options.model)  # Only here is its download shown, and can be stopped.
        counts = update_index(index, [folder], follow, models.options, pool=self.site.pool)
        work.data["summary"] = f"Files: {', '.join(f'{count:,} {kind}' for kind, count in counts.items()) or 0}."

    def _search(self, work: Work, words: str, like: Row | None, in_samples: bool) -> None:
        """Search for words, or for what is like a hit or an upload."""
        index = work.visitor.folder / "samples.sqlite" if in_samples else self.site.index
        if index is None or not (in_samples or index.exists()):
            raise InputError("There is no index to search yet. Add a folder to it first.")
        work.forget_lost_uploads()

        def step(models: Models) -> None:
            if in_samples:
                self._update(work, models, index, SAMPLES)
            picture = pictures.picture_of(Path(as_path(like["path"])), like) if like else None
            with closing(IndexReader(index, self.site.startup)) as reader:  # It may be a new file by now.
                found = reader.search(models, words, picture, HITS)
            folder = work.visitor.new_path("hits").parent
            hits = [_with_picture(work, dict(hit), folder / f"{place}.jpg") for place, hit in enumerate(found)]
            query = (f"pictures like {_name(like)}" if like else f"“{words}”") + " among the samples" * in_samples
            summary = f"Matches for {query}: {sum(bool(hit['matched']) for hit in hits) or 'none'}."
            work.data.update(chosen=0, hits=hits, summary=summary, in_samples=in_samples)

        self._start(work, index, step)


def _with_picture(work: Work, hit: Row, target: Path) -> Row:
    picture = Image.new("RGB", (pictures.SMALL, pictures.SMALL), "lightgrey")  # For a file that is gone.
    with suppress(VlmError, OSError):
        picture = pictures.picture_of(Path(as_path(hit["path"])), hit)
    return hit | {"picture": work.visitor.stored_name(pictures.save(picture, target))}


def _hit(work: Work, picture: str) -> Row:
    hit: Row | None = next((hit for hit in work.data["hits"] if hit["picture"] == picture), None)
    if hit is None:
        raise InputError("That picture is no longer among the results. Search again.")
    return hit


def _name(hit: Row) -> str:
    return Path(hit["path"]).name + place_of(hit)


def _reason(hit: Row) -> str:
    return " and ".join(_REASONS[each] for each in hit["matched"]).capitalize() or "Only close"


def _about(hit: Row) -> str:
    notes = lines("note", _reason(hit), "The file is gone." * ("missing" in hit), Path(hit["path"]).parent)
    return lines("headline", _name(hit)) + lines("said", hit.get("excerpt") or hit.get("text")) + notes
