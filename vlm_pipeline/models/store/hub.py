"""Downloads from huggingface.co, into the hub client's own cache."""

import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, list_repo_tree, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import ModelInfo, RepoFile
from huggingface_hub.utils.tqdm import tqdm

from vlm_pipeline.errors import ModelError, VlmError, notify, template_of
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import vlm_home

WEIGHTS = "model*.safetensors"
CHECKPOINT_FILES = ["*.json", "chat_template.jinja", "tokenizer.model", WEIGHTS]
SHA256_DIGITS = 64


class Repository:
    """One revision of a model on the hub, which is asked to describe it once. Offline, only the cache is used."""

    def __init__(self, name: str, revision: str | None = None, *, online: bool = True) -> None:
        self.name, self._revision, self._is_online = name, revision, online

    def list_files(self) -> list[str]:
        """Return the names of its files, or offline of those that have been downloaded."""
        if not self._is_online:
            return _names(self._snapshot())
        if isinstance(self._description, VlmError):
            raise self._description
        return [each.rfilename for each in self._description.siblings or ()]

    def download(self, patterns: list[str], progress: Progress) -> Path:
        """Return the folder that holds the matching files. Any that is damaged is downloaded again."""
        with hub_errors(self.name):
            folder = self._newest(patterns, progress) if self._is_online else self._cached(patterns)
        self._mend(folder, _matching(_names(folder), patterns), progress)
        return folder

    def mend_cached(self, progress: Progress) -> None:
        """Check whatever the cache has of this revision, which may be nothing."""
        self._mend(self._snapshot(), _names(self._snapshot()), progress)

    @cached_property
    def _description(self) -> ModelInfo | VlmError:
        """Without a network this fails at once, where the client's other calls keep trying for half a minute."""
        # A mirror may keep an outdated description at the address without a revision, with a commit that it lacks.
        revision = self._revision or constants.DEFAULT_REVISION
        try:
            with hub_errors(self.name):
                return model_info(self.name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except VlmError as error:
            return error

    def _snapshot(self) -> Path:
        folder = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(constants.HF_HUB_CACHE, folder, "snapshots", str(self._revision))

    def _cached(self, patterns: list[str]) -> Path:
        found = snapshot_download(self.name, revision=self._revision, allow_patterns=patterns, local_files_only=True)
        return Path(found)

    def _newest(self, patterns: list[str], progress: Progress) -> Path:
        """Fetch the files. If the hub does not answer, those in the cache will do."""
        if isinstance(self._description, VlmError):
            with suppress(FileNotFoundError):
                return self._cached(patterns)
            raise self._description
        repo, commit = self.name, str(self._description.sha)
        hashes = self._published_hashes(commit)
        # Large files are fetched on this thread, because Ctrl-C would wait for those on the client's threads.
        large = [name for name in _matching(hashes, patterns) if len(hashes[name]) == SHA256_DIGITS]
        for done, name in enumerate(large):
            hf_hub_download(repo, name, revision=commit, tqdm_class=_reporter(repo, progress, done, len(large)))
        bar = _reporter(repo, silent if large else progress)
        return Path(snapshot_download(repo, revision=self._revision, allow_patterns=patterns, tqdm_class=bar))

    def _mend(self, folder: Path, names: list[str], progress: Progress) -> None:
        hashes = self._published_hashes(folder.name) if names else {}
        for name in filter(hashes.__contains__, names):
            path, expected = folder / name, hashes[name]
            if _has_hash(path, expected):
                continue
            if not self._is_online:
                raise ModelError(f"The download {path} is damaged. Run `vlm pull` with the model's name.")
            notify(f"The download {path} is damaged. Fetching it again.")
            try:
                with hub_errors(self.name):
                    bar = _reporter(self.name, progress)
                    hf_hub_download(self.name, name, revision=folder.name, force_download=True, tqdm_class=bar)
            except VlmError as error:
                raise VlmError(f"The download {path} is damaged. {template_of(error)}") from error
            # A mirror may make up the Git ids of small files, but a large one's SHA-256 is the same everywhere.
            if len(expected) == SHA256_DIGITS and not _has_hash(path, expected):
                raise VlmError(f"{path} arrives damaged. Check the network and any mirror or proxy, and try again.")

    def _published_hashes(self, commit: str) -> dict[str, str]:
        """Return the hub's hash of each file: a large file's SHA-256, or a small file's Git id.

        A commit never changes, so the answer is kept for checks without a network. It is empty if it was never had.
        """
        kept = vlm_home() / "cache" / "hub" / f"{digest(self.name, commit)}.json"
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(kept.read_bytes()))
        if not self._is_online or isinstance(self._description, VlmError):
            return {}
        with hub_errors(self.name):
            tree = list(list_repo_tree(self.name, recursive=True, revision=commit))
        files = (each for each in tree if isinstance(each, RepoFile))
        hashes = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        with suppress(OSError, VlmError):  # The store may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            with replacing(kept) as file:
                file.write(json.dumps(hashes).encode())
        return hashes


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _has_hash(path: Path, expected: str) -> bool:
    try:
        as_git = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
        state = hashlib.sha256() if len(expected) == SHA256_DIGITS else as_git
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: state).hexdigest() == expected
    except OSError:
        return False


def _reporter(repo: str, progress: Progress, files_done: int = 0, files: int = 1) -> type[tqdm]:
    furthest = 0.0  # The client has one bar for the bytes received and one for those written.

    class Reporter(tqdm):
        """Hands the hub client's byte counts to `progress`, and draws nothing."""

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal furthest
            if self.unit == "B" and self.total and (share := min(self.n / self.total, 1)) > furthest:
                furthest = share
                progress(f"Downloading {repo}", (files_done + share) / files)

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
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise _explained(repo, error) from error


def _explained(repo: str, error: Exception) -> VlmError:
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in (error, error.__cause__)}
    if statuses & {401, 403, 404} or isinstance(error, errors.HFValidationError):
        return ModelError(
            f"{repo} is not a local path, and huggingface.co has no such model or denies access to it. "
            "Check the name; for a private or gated model run `hf auth login`."
        )
    # The Xet library is written in Rust, and gives the system's error only in its message.
    in_message = re.search(r"\(os error (\d+)\)", str(error))
    number = int(in_message[1]) if in_message else getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.EFBIG):
        return VlmError(
            f"Cannot write {getattr(error, 'filename', None) or constants.HF_HUB_CACHE}: {os.strerror(number)}. "
            "Free some disk space, or set HF_HOME to a writable folder with room."
        )
    if (status := max(statuses)) == 429 or status >= 500:
        return VlmError(
            f"Cannot download {repo}: huggingface.co is busy or down (HTTP {status}). "
            "Try again in a few minutes. `hf auth login` raises its limit on requests."
        )
    if isinstance(error, RuntimeError):
        return VlmError(
            f"Cannot download {repo}: the transfer from the hub's Xet storage failed. Try again. "
            "If a firewall or proxy blocks that storage, set HF_HUB_DISABLE_XET=1."
        )
    return VlmError(
        f"Cannot download {repo}: no working network connection to huggingface.co ({type(error).__name__}). "
        "A model is needed online once; connect and try again, or pass a local folder as [[model]]."
    )
