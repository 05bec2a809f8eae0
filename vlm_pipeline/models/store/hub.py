"""Downloads from huggingface.co, into the hub client's own cache."""

import errno
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from vlm_pipeline.errors import ModelError, VlmError
from vlm_pipeline.runtime.progress import Progress, silent

CHECKPOINT_FILES = ["*.json", "chat_template.jinja", "model*.safetensors"]


def read_config(repo: str) -> dict[str, Any]:
    """Small, so that an unsupported model is refused before its weights are fetched."""
    path = download(repo, ["config.json"], silent) / "config.json"
    if not path.exists():
        raise ModelError(f"{repo} has no config.json. For GGUF files name a quantisation, as in {repo}:Q4_K_M.")
    return dict(json.loads(path.read_bytes()))


def list_files(repo: str) -> list[str]:
    with hub_errors(repo):
        return list_repo_files(repo)


def download(repo: str, patterns: list[str], progress: Progress) -> Path:
    """The folder that holds the repository's matching files."""

    class Reporter(tqdm):
        """Hands the hub client's byte counts to `progress`, and draws nothing."""

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total and self.n:
                progress(f"Downloading {repo}", min(self.n / self.total, 1))

        def __init__(self, *args: Any, **settings: Any) -> None:
            settings |= {"disable": False, "file": io.StringIO(), "leave": False}
            super().__init__(*args, **settings)  # type: ignore[no-untyped-call]

    with hub_errors(repo):
        return Path(snapshot_download(repo, allow_patterns=patterns, tqdm_class=Reporter))


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except VlmError:
        raise
    except Exception as error:  # the client lets its HTTP library's own errors through
        causes = (error, error.__cause__)
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        if statuses & {401, 403, 404} or isinstance(error, errors.HFValidationError):
            raise ModelError(
                f"{repo} is not a local path, and huggingface.co has no such model or denies access to it. "
                "Check the name; for a private or gated model run `hf auth login`."
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.EFBIG):
            raise VlmError(f"Cannot save {repo}: {error.strerror}. Free some disk space, or set HF_HOME.") from error
        raise VlmError(
            f"Cannot download {repo}: no working network connection to huggingface.co ({type(error).__name__}). "
            "A model is needed online once; connect and try again, or pass a local folder as [[model]]."
        ) from error
