"""Downloads from huggingface.co, into the hub client's own cache."""

import errno
import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, list_repo_tree, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from vlm_pipeline.errors import ModelError, VlmError, template_of
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest, log
from vlm_pipeline.storage.paths import vlm_home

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


def _mend(repo: str, folder: Path, names: list[str], progress: Progress, online: bool) -> None:
    hashes = _published_hashes(repo, folder.name, online) if names else {}
    for name in filter(hashes.__contains__, names):
        path, expected = folder / name, hashes[name]
        if _has_hash(path, expected):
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
        # A mirror may make up the Git ids of small files, but a large one's SHA-256 is the same everywhere.
        if len(expected) == SHA256_DIGITS and not _has_hash(path, expected):
            raise VlmError(f"{path} arrives damaged. Check the network and any mirror or proxy, and try again.")


def _published_hashes(repo: str, commit: str, online: bool) -> dict[str, str]:
    """The hub's hash of each file: a large file's SHA-256, or a small file's Git id.

    A commit never changes, so the answer is kept for checks without a network. It is empty if it was never had.
    """
    kept = vlm_home() / "cache" / "hub" / f"{digest(repo, commit)}.json"
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(kept.read_bytes()))
    if not online:
        return {}
    try:
        list_files(repo, commit)  # This fails at once without a network, where the next call would keep trying.
    except VlmError:
        return {}
    with hub_errors(repo):
        files = [each for each in list_repo_tree(repo, recursive=True, revision=commit) if isinstance(each, RepoFile)]
    hashes = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
    with suppress(OSError, VlmError):  # The store may be read-only.
        kept.parent.mkdir(parents=True, exist_ok=True)
        with replacing(kept) as file:
            file.write(json.dumps(hashes).encode())
    return hashes


def _has_hash(path: Path, expected: str) -> bool:
    try:
        as_git = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
        state = hashlib.sha256() if len(expected) == SHA256_DIGITS else as_git
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: state).hexdigest() == expected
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
