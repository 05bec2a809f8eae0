"""Which parts of documents and videos are shown."""

from dataclasses import dataclass
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.storage.paths import expand_home

DEFAULT_FRAMES = 8
DEFAULT_QUESTION = "Describe this image."


@dataclass(frozen=True, kw_only=True)
class AttachmentOptions(Options):
    pages: str | None = option(None, "Pages of a PDF or TIFF, such as 1-3,5. Default: all.")
    video: Path | None = option(None, "A video, of which evenly spaced frames are shown.")
    frames: int | None = option(None, f"How many frames of the video. Default: {DEFAULT_FRAMES}.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pages is not None:
            self._store("pages", str(self.pages))
        if self.video is not None:
            self._store("video", expand_home(self.video))
        if self.video and self.video.parts[:1] in [("http:",), ("https:",)]:
            raise InputError("--video reads local files only. Download it first.")
        if self.frames and self.video is None:
            raise InputError("--frames samples a video, and none was given. Add --video.")
