"""A video in a request, as frames that are then treated like any other image."""

import asyncio
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

from PIL import Image

from vlm_pipeline.images.readers.video import read_frames
from vlm_pipeline.options.image import DEFAULT_FRAMES
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.pictures import Picture, check_image_count
from vlm_pipeline.ui.server.service import AdmittedRequest

MAX_FRAME_EDGE = 1024  # frames are shown at low detail


async def with_frames(
    turns: Sequence[RequestMessage], files: dict[Picture, bytes], admitted: AdmittedRequest
) -> list[RequestMessage]:
    """In `files` too, each video gives way to its frames."""
    check_image_count(sum(DEFAULT_FRAMES if picture.is_video else 1 for picture in files))
    shown: dict[str | Picture, list[str | Picture]] = {}
    for video in [picture for picture in files if picture.is_video]:
        shown[video] = []
        for seconds, frame in await asyncio.wrap_future(
            admitted.service.reader.submit(list, _frames(files.pop(video)))
        ):
            admitted.hold(len(frame))
            files[picture := Picture("", "low")] = frame
            shown[video] += [f"\nFrame at {seconds:.1f} s:", picture]
        shown[video].append("\n\n")
    return [
        replace(turn, parts=tuple(each for part in turn.parts for each in shown.get(part, [part]))) for turn in turns
    ]


def _frames(video: bytes) -> Iterator[tuple[float, bytes]]:
    for frame in read_frames(video, DEFAULT_FRAMES):
        (image := Image.fromarray(frame.rgb)).thumbnail((MAX_FRAME_EDGE, MAX_FRAME_EDGE))
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        yield frame.seconds, file.getvalue()
