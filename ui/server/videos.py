"""A video in a request, as frames that are then treated like any other image."""

import asyncio
import io
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from vlm_pipeline.images.scenes import choose_frames
from vlm_pipeline.options.image import DEFAULT_FRAMES
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.pictures import Picture, check_image_count
from vlm_pipeline.ui.server.service import AdmittedRequest

MAX_FRAME_EDGE = 1024  # frames are shown at low detail


async def with_frames(
    turns: Sequence[RequestMessage], files: dict[Picture, bytes], admitted: AdmittedRequest
) -> tuple[list[RequestMessage], list[str]]:
    """Return the turns with frames in place of videos, as in `files` too, and notes on scenes that were left out."""
    check_image_count(sum(DEFAULT_FRAMES if picture.is_video else 1 for picture in files))
    shown: dict[str | Picture, list[str | Picture]] = {}
    notes = []
    for video in [picture for picture in files if picture.is_video]:
        shown[video] = []
        frames, omission = await asyncio.wrap_future(admitted.service.reader.submit(_frames, files.pop(video)))
        notes += [f"{omission} Send it in shorter parts."] if omission else []
        for seconds, frame in frames:
            admitted.hold(len(frame))
            files[picture := Picture("", "low")] = frame
            shown[video] += [f"\nFrame at {seconds:.1f} s:", picture]
        shown[video].append("\n\n")
    return [
        replace(turn, parts=tuple(each for part in turn.parts for each in shown.get(part, [part]))) for turn in turns
    ], notes


def _frames(video: bytes) -> tuple[list[tuple[float, bytes]], str | None]:
    frames, omission = choose_frames(video, DEFAULT_FRAMES)
    pictures = []
    for frame in frames:
        (image := Image.fromarray(frame.rgb)).thumbnail((MAX_FRAME_EDGE, MAX_FRAME_EDGE))
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        pictures.append((frame.seconds, file.getvalue()))
    return pictures, omission
