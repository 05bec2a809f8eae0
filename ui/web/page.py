"""The Gradio app: the page's frame, and its one public endpoint."""

import os
from pathlib import Path
from threading import Event

import gradio as gr
from gradio.events import api
from gradio.utils import get_upload_folder

from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Message
from vlm_pipeline.options.image import DEFAULT_QUESTION
from vlm_pipeline.prompts import chat_prompt
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.ui.web.jobs import explain
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import HERE, for_page, render
from vlm_pipeline.ui.web.settings import PageSettings, SettingsForm
from vlm_pipeline.ui.web.tabs.chat import read_file
from vlm_pipeline.ui.web.visitors import TABS

ONLY_UPLOADS = "Only uploaded files are read, never a path or an address. Upload the file."
UPLOAD_SECONDS = 3600  # for which the endpoint's files are kept
MAX_API_REQUESTS = 16  # at once; further ones wait


def build_page(host: ModelHost, form: SettingsForm, initial: PageSettings, has_login: bool) -> gr.Blocks:
    """The page uses none of Gradio's events: their client reloads it whenever the connection drops."""
    sweep = (UPLOAD_SECONDS // 6, UPLOAD_SECONDS)
    page = gr.Blocks(title="vlm", analytics_enabled=False, fill_width=True, delete_cache=sweep)
    with page:
        tabs = [(tab, render(tab.name, "frame")) for tab in TABS]
        html = render("page", "page", tabs=tabs, sections=form.sections, has_login=has_login)
        script = (HERE / "page.js").read_text(encoding="utf-8")
        # Gradio gives "@children" a meaning.
        gr.HTML(html.replace("@", "&#64;"), js_on_load=script, elem_id="page", apply_default_css=False)
        _add_endpoint(host, initial)
    return page


def _add_endpoint(host: ModelHost, settings: PageSettings) -> None:
    def ask(image: gr.FileData, question: str = "") -> str:
        """Answer a question about an image, a PDF or a video, with the model and options that the page started with."""
        try:
            path = _uploaded(str(image.get("path", "")) if isinstance(image, dict) else "")
            with host.use(settings.model, Event()) as models:
                text = str(question) if str(question or "").strip() else DEFAULT_QUESTION
                prompt = chat_prompt(
                    settings.system, (), Message("user", (*read_file(models.pipeline, path, settings), text))
                )
                return stream_answer(models, prompt, settings.generation).collect().text
        except Exception as error:
            raise gr.Error(for_page(explain(error)), print_exception=False) from None

    api(ask, api_name="ask", concurrency_limit=MAX_API_REQUESTS)


def _uploaded(path: str) -> Path:
    """Refuses anything but an upload."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(get_upload_folder())):
        raise InputError(ONLY_UPLOADS)
    if not Path(path).is_file():
        raise InputError(f"The upload {Path(path).name} has expired. Upload it again.")
    return Path(path)
