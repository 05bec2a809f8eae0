"""A scripted model whose words have probabilities."""

import math
import re
from dataclasses import replace

import numpy as np

import vlm_pipeline as vp
from tests.scripted import ScriptedDecoder, scripted_pipeline, texts_in
from vlm_pipeline.answers import Answer, Chunk, TokenLogprob

PHOTO = np.full((48, 64, 3), (30, 60, 200), np.uint8)


def answer_from(reply):
    """A word such as "kite~" is unlikely, and in "kite/ball" the ball was the runner-up."""

    def token(word):
        chance, word = 0.1 if "~" in word else 0.99, word.replace("~", "")
        word, *others = word.split("/")
        top = tuple(TokenLogprob(f" {other}", math.log(0.1), ()) for other in others)
        return TokenLogprob(word, math.log(chance), tuple(word.encode()), top)

    tokens = tuple(map(token, re.findall(r" ?[\w~/]+|.", reply)))
    text = "".join(each.token for each in tokens)
    return Answer(text=text, finish_reason="stop", prompt_tokens=0, completion_tokens=5, logprobs=tokens)


class Replying(ScriptedDecoder):
    """Gives the first reply whose key is in the question. A number is the probability of a yes."""

    def _run(self, prompt, options, cancel, length):
        reply = next((reply for key, reply in self.script.items() if key in texts_in(prompt)[-1]), "")
        if isinstance(reply, float):
            yield Chunk("", replace(answer_from("yes"), probabilities={"yes": reply, "no": 1 - reply}))
        else:
            answer = answer_from(reply)
            yield Chunk("", replace(answer, text=(options.answer_start + answer.text).strip()))


def caption(replies, picture=PHOTO, **options):
    pipeline = scripted_pipeline()
    pipeline.decoder = Replying(replies)
    pipeline.vision.processor.prefers_questions = True
    (row,) = vp.Model(pipeline).caption([picture], **options)
    return row.get("caption") or f"error: {row['error']}"
