"""Downloads from huggingface.co, into the hub client's own cache."""

import errno
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from vlm_pipeline.errors import ModelError, VlmError, template_of
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage.cache import log

WEIGHTS = "model*.safetensors"
CHECKPOINT_FILES = ["*.json", "chat_template.jinja", "tokenizer.model", WEIGHTS]
SHA256_DIGITS = 64


def list_files(repo: str, revision: str | None = None, *, online: bool = True) -> list[str]:
    """Offline, those that have been downloaded."""
    if not online:
        return _names(_snapshot(repo, str(revision)))
    with hub_errors(repo):
        # Not `list_repo_files`, which retries for half a minute when there is no network.
        return [each.rfilename for each in model_info(repo, revision=revision).siblings or ()]


def download(
    repo: str, patterns: list[str], progress: Progress, revision: str | None = None, *, online: bool = True
) -> Path:
    """The folder that holds the repository's matching files. Any that is damaged is downloaded again."""
    with hub_errors(repo):
        bar = _reporter(repo, progress)
        folder = Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, local_files_only=not online, tqdm_class=bar
            )
        )
    wanted = [name for name in _names(folder) if any(fnmatchcase(name, each) for each in patterns)]
    _mend(repo, folder, wanted, progress, online)
    return folder


def mend_cached(repo: str, revision: str, progress: Progress) -> None:
    """Whatever of that revision is in the cache, which may be nothing."""
    folder = _snapshot(repo, revision)
    _mend(repo, folder, _names(folder), progress, online=True)


def _snapshot(repo: str, revision: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "snapshots", revision)


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _mend(repo: str, folder: Path, names: Iterable[str], progress: Progress, online: bool) -> None:
    for name in names:
        if _is_sound(path := folder / name):
            continue
        if not online:
            raise ModelError(f"The download {path} is damaged. Run `vlm pull` with the model's name.")
        log.warning("The download %s is damaged. Fetching it again.", path)
        try:
            with hub_errors(repo):
                bar = _reporter(repo, progress)
                hf_hub_download(repo, name, revision=folder.name, force_download=True, tqdm_class=bar)
        except VlmError as error:
            raise VlmError(f"The download {path} is damaged. {template_of(error)}") from error
        # A mirror may make up the names of small files, but a large one's is its SHA-256 everywhere.
        if len(path.resolve().name) == SHA256_DIGITS and not _is_sound(path):
            raise VlmError(f"{path} arrives damaged. Check the network and any mirror or proxy, and try again.")


def _is_sound(path: Path) -> bool:
    """The cache links each file to a blob that is named by its hash. Without links, the hash is not known."""
    blob = path.resolve()
    if not path.is_symlink() or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return True
    try:
        as_git = hashlib.sha1(b"blob %d\0" % blob.stat().st_size, usedforsecurity=False)
        state = hashlib.sha256() if len(blob.name) == SHA256_DIGITS else as_git
        with blob.open("rb") as file:
            return hashlib.file_digest(file, lambda: state).hexdigest() == blob.name
    except OSError:
        return False


def _reporter(repo: str, progress: Progress) -> type[tqdm]:
    class Reporter(tqdm):
        """Hands the hub client's byte counts to `progress`, and draws nothing."""

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total and self.n:
                progress(f"Downloading {repo}", min(self.n / self.total, 1))

        def __init__(self, *args: Any, **settings: Any) -> None:
            settings |= {"disable": False, "file": io.StringIO(), "leave": False}
            super().__init__(*args, **settings)  # type: ignore[no-untyped-call]

    return Reporter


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
            raise VlmError(
                f"Cannot write {error.filename or constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some disk space, or set HF_HOME to a writable folder with room."
            ) from error
        raise VlmError(
            f"Cannot download {repo}: no working network connection to huggingface.co ({type(error).__name__}). "
            "A model is needed online once; connect and try again, or pass a local folder as [[model]]."
        ) from error
