"""An item for each scene of a video."""

import os
from pathlib import Path
from typing import cast

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.images.reading import ImageSource
from vlm_pipeline.images.scenes import find_scenes
from vlm_pipeline.images.sources import FileSource
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, VIDEO_SUFFIXES, split_name
from vlm_pipeline.tasks.base import Item, failure

_STILL_SUFFIXES = PHOTO_SUFFIXES | DOCUMENT_SUFFIXES


def is_video_source(source: ImageSource) -> bool:
    """Whether it is a video. A file that is named as a picture or a document is not opened to find out."""
    if not isinstance(source, str):
        return isinstance(source, bytes) and is_video(source)
    suffix = split_name(source)[1]
    if suffix in _STILL_SUFFIXES:
        return False
    try:
        return is_video(Path(source)) if os.path.isfile(source) else suffix in VIDEO_SUFFIXES  # noqa: PTH113
    except InputError:
        return False


def scene_items(video: Item, every: float | None) -> list[Item]:
    """Return the items of a video's scenes. If it is cut off, the last is an error that starts where it ends."""
    items = []
    try:
        for scene in find_scenes(cast(FileSource, video.images[0]), every):
            times = {"start": scene.start, "end": scene.end, "time": scene.time}
            items.append(video._replace(fields=video.fields | times))
    except InputError as error:
        rest = dict.fromkeys(("start", "end"), items[-1].fields["end"]) if items else {}
        items.append(video._replace(fields=video.fields | rest, result=failure(error)))
    return items
