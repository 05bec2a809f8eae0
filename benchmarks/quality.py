"""How good the answers are as they come: python -m benchmarks.quality DATA [--model NAME] [--parts captions ...]

Each photo is encoded once for all the caption parts, and their times leave that out.
DATA holds captions/ (items.jsonl, images, score.py and invented.py) and vqa/, as benchmarks.accuracy takes it.
"""

import argparse
import json
import re
import runpy
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from time import process_time

import numpy as np

import vlm_pipeline as vp
from benchmarks.accuracy import TOKENS, is_right
from benchmarks.report import machine, table
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import DEFAULT_MODEL
from vlm_pipeline.tasks.caption.styles import STYLES

FILLER = re.compile(r"\b(this|the) (image|picture|photo)\b|\b(we|i) can see\b|^there (is|are)\b", re.IGNORECASE)


def items_of(folder):
    return [json.loads(line) for line in (folder / "items.jsonl").read_text(encoding="utf-8").splitlines()]


@cache
def embeddings_of(load, folder):
    with load() as model:
        images = (model.pipeline.prepare(folder / item["image"], ImageOptions()) for item in items_of(folder))
        return {image.key: model.pipeline.embed(image) for image in images}


def timed_captions(load, folder, **options):
    """Return the captions, and this process's CPU seconds."""
    embeddings = embeddings_of(load, folder)
    with load() as model:  # afresh, so that its caches are empty
        model.pipeline.vision.embed = lambda views, norm, key, cancel: embeddings[key]
        started = process_time()
        rows = model.caption([folder / item["image"] for item in items_of(folder)], **options)
        return [row.get("caption", "") for row in rows], process_time() - started


def captions(load, data):
    folder = data / "captions"
    cider_d, references = runpy.run_path(str(folder / "score.py"))["cider_d"], items_of(folder)
    # Without a style, a prompt is neither steered nor tidied.
    for label, options in (("the same prompt, greedy", {"prompt": STYLES["short"].prompt}), ("default", {})):
        texts, seconds = timed_captions(load, folder, **options)
        scores = cider_d({at: item["captions"] for at, item in enumerate(references)}, dict(enumerate(texts)))
        filler = sum(bool(FILLER.search(text)) for text in texts)
        yield f"Captions, {label}", f"CIDEr-D {fmean(scores.values()):.3f}, {filler} with filler", seconds, texts


def invention(load, data, label, **options):
    """The design was made on the even rows, so the odd ones are scored apart."""
    folder = data / "captions"
    named, items = runpy.run_path(str(folder / "invented.py"))["named"], items_of(folder)
    texts, seconds = timed_captions(load, folder, **options)
    pairs, results = [(named(text), item, text) for text, item in zip(texts, items, strict=True)], []
    for rows, some in (("all", pairs), ("odd", pairs[1::2])):
        inventing = fmean(
            bool(said - set(item["objects"]) - named(" . ".join(item["captions"]))) for said, item, _ in some
        )
        found = sum(len(said & set(item["objects"])) for said, item, _ in some)
        recall = found / sum(len(item["objects"]) for _, item, _ in some)
        words = fmean(len(text.split()) for *_, text in some)
        results.append(f"{rows} rows: {inventing:.0%} invent, recall {recall:.2f}, {words:.0f} words")
    return label, "; ".join(results), seconds, texts


def detailed(load, data):
    yield invention(load, data, "Detailed captions", style="detailed")


def free(load, data):
    yield invention(load, data, "The model's free description", prompt=STYLES["detailed"].prompt)


def tags(load, data):
    texts, seconds = timed_captions(load, data / "captions", style="tags")
    lists = [text.split(", ") for text in texts]
    usable = sum(2 <= len(each) <= 25 and all(len(tag.split()) <= 4 for tag in each) for each in lists)
    yield "Usable tag lists", f"{usable} of {len(lists)}, {fmean(map(len, lists)):.1f} tags each", seconds, texts


def questions(load, data):
    """Receipts are read by schema straight after their questions, so that part finds the image encoded."""
    folder = data / "vqa"
    items, answers, fields, seconds = items_of(folder), {}, {}, np.zeros(2)
    with load() as model:
        for image in sorted({item["image"] for item in items}):
            own, started = [item for item in items if item["image"] == image], process_time()
            for item in own:
                answers[item["id"]] = model.ask(item["question"], [folder / image], max_new_tokens=TOKENS)
            asked = process_time()
            if own[0]["kind"] == "document":
                read = json.loads(model.ask("Read this receipt.", [folder / image], schema="company, date, total").text)
                fields |= {item["id"]: read[item["task"]] for item in own}
            seconds += asked - started, process_time() - asked
    right = np.array([is_right(item, answers[item["id"]].text) for item in items])
    sure = np.array([answers[item["id"]].confidence for item in items])
    auroc = np.mean((np.sign(sure[right][:, None] - sure[~right]) + 1) / 2)
    texts = {key: answer.text for key, answer in answers.items()}
    yield "Questions", f"{right.sum()} of {len(items)} right, AUROC {auroc:.3f}", seconds[0], texts
    receipts = [item for item in items if item["id"] in fields]
    by_schema, by_question = (sum(is_right(item, each[item["id"]]) for item in receipts) for each in (fields, texts))
    yield "Receipt fields", f"{by_schema} of {len(receipts)} by schema, {by_question} by question", seconds[1], fields


PARTS = {part.__name__: part for part in (captions, detailed, free, tags, questions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--answers", type=Path, help="save every answer in this JSON file")
    arguments = parser.parse_args()
    load = partial(vp.load, arguments.model, threads=arguments.threads)
    rows = [row for part in arguments.parts for row in PARTS[part](load, arguments.data)]
    shown = [(label, result, f"{seconds:.0f}") for label, result, seconds, _ in rows]
    print(machine(), table([arguments.model, "Result", "CPU seconds"], shown), sep="\n")
    if arguments.answers:
        arguments.answers.write_text(json.dumps({row[0]: row[-1] for row in rows}, indent=1))


if __name__ == "__main__":
    main()
