"""Search hits in a gallery, with the reason for each and a way to its original."""

import re
from pathlib import Path
from typing import Any

import gradio as gr

from vlm_pipeline.errors import InputError
from vlm_pipeline.tasks.base import Row
from vlm_pipeline.ui.web.tabs.base import Tab, View, escaped, panel, status
from vlm_pipeline.ui.web.wording import label_of
from vlm_pipeline.ui.web.work.search import SearchWork

EXAMPLE = "a cup of coffee"
_REASONS = {"print": "printed words", "caption": "caption", "picture": "what it shows"}


class SearchTab(Tab[SearchWork]):
    title, kind = "Search", SearchWork

    def build(self) -> None:
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                self.words = gr.Textbox(
                    label="Words", placeholder="a red bus", max_lines=1, submit_btn="Find", elem_id="query"
                )
                self.like = gr.File(label="Or a picture like it", height=110, elem_classes="drop")
                with gr.Accordion("Add a folder to the index", open=True, visible=self.site.is_local):
                    self.folder = gr.Textbox(label="Folder", placeholder="~/Pictures", max_lines=1, submit_btn="Index")
                    self.indexed = panel()
                    self.stop = gr.Button("Stop", size="md", visible=False)
            with gr.Column(scale=4, min_width=320):
                self.status = panel(elem_classes="headline")
                with gr.Column(elem_classes="invitation") as self.empty:
                    gr.Markdown("### Find a photo or a page\nSearch by what it shows, or by the words printed on it.")
                    example = gr.Button("Try an example", variant="primary")
                with gr.Row(visible=False) as self.results:
                    with gr.Column(scale=3, min_width=320):
                        self.hits = gr.Gallery(
                            label="Results",
                            show_label=False,
                            columns=4,
                            allow_preview=False,
                            buttons=[],
                            elem_id="hits",
                        )
                    with gr.Column(scale=2, min_width=260):
                        self.picture = gr.Image(show_label=False, interactive=False, buttons=[], height=280)
                        self.about = panel()
                        with gr.Row(elem_classes="actions"):
                            original = gr.Button("Open the original", size="md")
                            similar = gr.Button("More like this", size="md")
        self.shown = gr.Textbox(visible="hidden")  # Of the hit that this browser shows.
        self.on([self.words.submit], self._find, [self.words])
        self.on([self.like.upload], self._find_like, [self.like], [self.like, self.words])
        self.on([example.click], self._try_example, [], [self.words])
        self.on([self.hits.select], lambda work, event: work.data.update(chosen=event.index), is_quiet=True)
        self.on([similar.click], self._find_similar, [self.shown], [self.words])
        self.offer_file(original, SearchWork.original, [self.shown], opens=True)
        if self.site.is_local:
            self.on([self.folder.submit], self._add_folder, [self.folder])
            self.on([self.stop.click], SearchWork.stop)

    def view(self, work: SearchWork) -> View:
        hits, folder = work.data.get("hits", []), work.visitor.folder
        chosen = hits[work.data["chosen"] % len(hits)] if hits else None
        shown = [(str(folder / hit["picture"]), _reason(hit).capitalize()) for hit in hits]
        matches = sum(bool(hit["matched"]) for hit in hits)
        text = ""
        if work.job and work.job.is_running:
            text = work.job.loading or "Searching…"
        elif "for" in work.data:
            subject = work.data["for"] + " among the samples" * work.data["in_samples"]
            text = f"Matches for {subject}: {matches or 'none'}." + " What is only close is marked." * (
                matches < len(hits)
            )
        progress, indexed = (
            work.progress,
            status(work.data.get("indexed", ""), work.indexing.error if work.indexing else ""),
        )
        if work.is_indexing:
            done = progress.total - progress.left if progress else 0
            share = done / progress.total if progress and progress.total else 0
            indexed = status(
                f"Indexed {done:,} of {progress.total:,}."
                if progress
                else (work.indexing and work.indexing.loading) or "Starting…",
                share=share,
            )
        return {
            self.status: status(text, self.problem(work), work.job.error if work.job else ""),
            self.empty: {"visible": not hits},
            self.results: {"visible": bool(hits)},
            self.hits: {"value": shown, "selected_index": hits.index(chosen) if hits else None},
            self.picture: {"value": chosen and str(folder / chosen["picture"])},
            self.about: {"value": _about(chosen) if chosen else ""},
            self.shown: {"value": chosen["id"] if chosen else ""},
            self.indexed: indexed,
            self.stop: {"visible": work.is_indexing},
        }

    def restored(self, work: SearchWork) -> View:
        return {self.words: {"value": work.data["words"]}} if work.data.get("words") else {}

    def _find(self, work: SearchWork, words: str) -> None:
        work.find(words)

    def _find_like(self, work: SearchWork, path: str) -> View:
        """The words go, or they would outweigh the picture."""
        work.find("", {"path": path})
        return {self.like: {"value": None}, self.words: {"value": ""}}

    def _find_similar(self, work: SearchWork, id: str) -> View:
        work.find_similar(id)
        return {self.words: {"value": ""}}

    def _try_example(self, work: SearchWork) -> View:
        work.try_samples(EXAMPLE)
        return {self.words: {"value": EXAMPLE}}

    def _add_folder(self, work: SearchWork, folder: str, request: Any) -> None:
        """A proxy on this machine would bring visitors from other machines."""
        headers = dict(request.headers)
        is_forwarded = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
        if is_forwarded or not re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", headers.get("host", "")):
            raise InputError("Folders can be added only on the server's own machine. Run `vlm index` there.")
        work.add_folder(folder)


def _reason(hit: Row) -> str:
    return " and ".join(_REASONS[each] for each in hit["matched"]) or "only close"


def _about(hit: Row) -> str:
    name = label_of(hit | {"path": Path(hit["path"]).name})
    why = f"Matched by {_reason(hit)}." if hit["matched"] else "It is no match, only among the closest."
    quoted = hit.get("excerpt") or hit.get("text")
    lines = (why, "The file is no longer there." * ("missing" in hit), Path(hit["path"]).parent)
    quote = f"<blockquote>{escaped(quoted)}</blockquote>" if quoted else ""
    return f"<b>{escaped(name)}</b>{quote}" + "".join(
        f'<p class="status">{escaped(each)}</p>' for each in lines if each
    )
