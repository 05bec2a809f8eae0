"""A real `Pipeline` around a decoder and an encoder that need no model."""

from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.encoders.base import Encoder, Views
from vlm_pipeline.encoders.geometry import fit
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.errors import ContextOverflowError
from vlm_pipeline.messages import RawPrompt, images_in
from vlm_pipeline.pipeline import Pipeline

VIEW_TOKENS = 4


class ScriptedProcessor:
    norm = PRESETS["siglip"]
    prefers_questions = False
    page_prompt = ""

    def view(self, rgb, options):
        """One view at low detail, and otherwise two tiles more."""
        count = 1 if options.detail == "low" else 3
        pixels = (fit(rgb, 16, 16, options, "stretch"),) * count
        tiles = (1, 2) if count > 1 else (0, 0)
        return Views(pixels=pixels, layout=(VIEW_TOKENS * count,), placeholder="<image>", tiles=tiles)


class ScriptedEncoder(Encoder):
    """Each row is the view's mean colour."""

    def __init__(self):
        self.calls = 0

    def encode(self, rgb, norm):
        self.calls += 1
        return np.tile(rgb.mean(axis=(0, 1), dtype=np.float32), (VIEW_TOKENS, 1))

    def close(self):
        pass


class ScriptedVision(Vision):
    """Tests' pictures are of one colour. Shared as blank views, they would hide an image that is encoded twice."""

    def find_blank(self, rgb):
        return None

    def _encode(self, views, norm, cancel):
        if len(parts := list(self.encoder.encode_all(views, norm, cancel))) < len(views):
            raise CancelledError
        return parts


def texts_in(prompt):
    if isinstance(prompt, RawPrompt):
        return [prompt.content]
    return [part for message in prompt for part in message.parts if isinstance(part, str)]


def echo(prompt, options):
    """Repeat the prompt's words, after each image's mean colour."""
    colours = [
        ",".join(f"{value:.0f}" for value in image.views.pixels[0].mean(axis=(0, 1))) for image in images_in(prompt)
    ]
    words = [*colours, *" ".join(texts_in(prompt)).split()]
    return [word if index == 0 else f" {word}" for index, word in enumerate(words)]


class ScriptedDecoder:
    """`script(prompt, options)` gives the answer's pieces, one token each. A word of the prompt is a token."""

    is_steerable = True
    thinks = writes_doctags = False
    tool_format = None

    def __init__(self, script=echo, context_length=512, batch_size=4):
        self.script, self.context_length, self.batch_size = script, context_length, batch_size
        self.requests = []

    def count_tokens(self, prompt, options):
        return len(" ".join(texts_in(prompt)).split()) + sum(image.views.tokens for image in images_in(prompt))

    def generate(self, prompt, options, cancel, embed):
        length = self.count_tokens(prompt, options)
        if length >= self.context_length:
            raise ContextOverflowError(length, self.context_length)
        return self._run(prompt, options, cancel, length)

    def _run(self, prompt, options, cancel, length):
        self.requests.append((prompt, options))
        pieces, reason = [], "stop"
        for piece in self.script(prompt, options):
            if cancel.is_set() or len(pieces) == min(options.max_new_tokens, self.context_length - length):
                reason = "cancelled" if cancel.is_set() else "length"
                break
            pieces.append(piece)
            yield Chunk(piece)
        answer = Answer(text="".join(pieces), finish_reason=reason, prompt_tokens=length, completion_tokens=len(pieces))
        shares = dict(zip(options.choices, (0.75, 0.25), strict=False))
        yield Chunk("", replace(answer, confidence=0.75, probabilities=shares) if shares else answer)

    def close(self):
        pass


def scripted_pipeline(script=echo, **decoder_settings):
    vision = ScriptedVision(ScriptedProcessor(), ScriptedEncoder())
    return Pipeline("scripted", ScriptedDecoder(script, **decoder_settings), vision)
