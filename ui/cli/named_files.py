"""Tells the files on a command line, or in a line of a chat, from the question."""

import io
import os
import re
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images.readers.pillow_formats import identify
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.images.sources import is_url, name_of
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, VIDEO_SUFFIXES, split_name
from vlm_pipeline.options.image import AttachmentOptions
from vlm_pipeline.storage.paths import expand_home
from vlm_pipeline.ui.cli.console import say

_SUFFIXES = PHOTO_SUFFIXES | DOCUMENT_SUFFIXES | VIDEO_SUFFIXES
_NAME_END = re.compile(rf"(?<=[^\s.*])(?:{'|'.join(map(re.escape, sorted(_SUFFIXES)))})(?!\w|\.\w)", re.IGNORECASE)
_NAME_START = re.compile(r"""(?:^|(?<=[\s"'(“‘]))(?=\S)""")
_HEAD_BYTES = 1024
_LONGEST_PATH = 500
_AS_TEXT = "or put it in backticks if it is only text."


def split_arguments(arguments: list[str], has_question: bool, has_pictures: bool) -> tuple[list[str], str | None]:
    """The files and the question. What looks like a path counts as a file even if there is none, so it is reported."""
    texts = [each for each in arguments if not _is_file(each, has_pictures)]
    if len(texts) > 1 or has_question or (len(arguments) == 1 and not has_pictures):
        texts = [each for each in texts if not _is_missing_file(each, is_alone=len(texts) == 1 and not has_question)]
    if len(texts) > 1:
        raise InputError(
            f"Neither {name_of(texts[0])!r} nor {name_of(texts[1])!r} is a file. "
            "Check the path, or put the whole question in quotation marks."
        )
    return [_as_path(each) for each in arguments if each not in texts], next(iter(texts), None)


def files_in_question(question: str, shown: Collection[str] = ()) -> list[str]:
    """The pictures, documents and videos that it names, as when a file is dragged into the terminal.

    Those that the model has been `shown` are left out.
    """
    found = []
    for suffix in _NAME_END.finditer(question):
        before = question[max(0, suffix.end() - _LONGEST_PATH) : suffix.end()]
        names = [before[start.start() :] for start in _NAME_START.finditer(before)]
        if not names or "`" in names[-1]:
            continue
        paths = [_as_path(each) for name in names for each in (name, re.sub(r"\\(\W)", r"\1", name))]
        if path := next((each for each in paths if _is_regular_file(each)), None):
            found.append(path)
        elif names[-1] in shown:
            continue
        elif is_url(names[-1]):  # an address in the middle of some text is no consent to fetch it
            raise InputError(f"The question names {name_of(names[-1])}. Give it on its own to show it, {_AS_TEXT}")
        elif re.search(r"[/\\]", names[-1]):
            raise InputError(
                f"The question names {name_of(names[-1])}, but there is no such file. Check it, {_AS_TEXT}"
            )
        elif not shown:
            say(f"Note: there is no file {name_of(names[-1])}, so the model sees only its name.")
    return [each for each in dict.fromkeys(found) if each not in shown]


def whole_line_file(line: str) -> str | None:
    """The file, if the line is nothing but its name, perhaps quoted or escaped as a terminal does that."""
    name = line.strip("'\"")
    for each in (line, name, re.sub(r"\\(\W)", r"\1", name)):
        if _is_regular_file(_as_path(each)) and _has_suffix(each):
            return _as_path(each)
    return _as_path(name) if _has_suffix(name) and not re.search(r"\s", name) else None


def with_video(files: list[str], attached: AttachmentOptions) -> tuple[list[str], AttachmentOptions]:
    """Move a video from the files to the options."""
    videos = [each for each in files if _is_video(each)]
    if len(videos) + (attached.video is not None) > 1:
        raise InputError("A question can have one video, and several were given. Ask about each in turn.")
    pictures = [each for each in files if each not in videos]
    return pictures, replace(attached, video=Path(videos[0])) if videos else attached


def is_picture_on_stdin() -> bool:
    """Nothing is taken from it, since other input there may be meant for a shell's loop."""
    with suppress(OSError, ValueError, AttributeError, ImageError):
        return bool(identify(io.BytesIO(_peek(sys.stdin.fileno())), "stdin"))
    return False


def is_data_piped() -> bool:
    """Whether bytes are waiting in a pipe on stdin. Windows does not tell."""
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError, ValueError, AttributeError):
            is_pipe = stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)
            return is_pipe and any(fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, bytes(4)))
    return False


def _peek(descriptor: int) -> bytes:
    """The next bytes of a file or, on Linux, those that are waiting in a pipe."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        head = os.read(descriptor, _HEAD_BYTES)
        os.lseek(descriptor, -len(head), os.SEEK_CUR)
        return head
    if sys.platform == "linux" and stat.S_ISFIFO(mode):
        import ctypes

        copy, inlet = os.pipe()
        try:
            count = ctypes.CDLL(None).tee(descriptor, inlet, ctypes.c_size_t(_HEAD_BYTES), os.SPLICE_F_NONBLOCK)
            return os.read(copy, count) if count > 0 else b""
        finally:
            os.close(copy)
            os.close(inlet)
    return b""


def _is_file(argument: str, has_pictures: bool) -> bool:
    if argument == "-" or (argument and os.path.lexists(expand_home(argument))):
        # Beside a picture, one word is the question, even if a folder happens to have that name.
        return not (has_pictures and argument.isalpha() and not _is_regular_file(argument))
    if re.search(r"\s", argument):
        return False
    has_extension = re.fullmatch(r".*\w\.[a-z][a-z0-9]{1,4}", argument, re.IGNORECASE)
    folder = os.path.dirname(argument)  # noqa: PTH120
    is_in_folder = folder and (argument.startswith(("/", "./", "../", "~/")) or os.path.isdir(folder))  # noqa: PTH112
    return bool(has_extension or is_in_folder or re.match("(https?|file)://", argument, re.IGNORECASE))


def _is_missing_file(text: str, is_alone: bool) -> bool:
    """A name with spaces, unless it is a question that ends in the name of a file that exists."""
    if not _has_suffix(text) or "\n" in text:
        return False
    return not is_alone or not any(_is_regular_file(text[start.start() :]) for start in _NAME_START.finditer(text))


def _has_suffix(name: str) -> bool:
    name = re.sub("[?#].*", "", name) if is_url(name) else name
    return split_name(name)[1] in _SUFFIXES and not name.rpartition(".")[0].endswith((" ", "*"))


def _is_regular_file(path: str) -> bool:
    return os.path.isfile(expand_home(path))  # noqa: PTH113 (which never raises)


def _is_video(file: str) -> bool:
    if _is_regular_file(file):
        return is_video(expand_home(file))
    return split_name(file)[1] in VIDEO_SUFFIXES


def _as_path(name: str) -> str:
    """File managers copy a file as a file:// address."""
    if not name.lower().startswith("file:///"):
        return name
    path = unquote(urlsplit(name).path, errors="surrogateescape")
    return path.removeprefix("/") if os.name == "nt" else path
