"""Right answers on a question set: python -m benchmarks.accuracy FOLDER --detail low auto high

FOLDER holds items.jsonl (id, image, question, answers, kind) and may hold the reference's answers, by id,
in transformers-fp32-low.json. Seconds count each image's first question only, since later ones hit the caches.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import CONTENDERS
from benchmarks.report import machine, table

TOKENS = 24
CHART_TOLERANCE = 0.05  # ChartQA's usual metric


def plain(text):
    return " ".join(text.lower().split()).rstrip(".!?,;: ")


def number(text):
    match = re.fullmatch(r"(?:rm|\$)?\s*(-?[\d,]*\.?\d+)\s*%?", text)
    return float(match[1].replace(",", "")) if match else None


def is_right(item, text):
    def matches(label):
        given, wanted = number(plain(text)), number(label)
        if given is None or wanted is None:
            return plain(text).replace(" ", "") == label.replace(" ", "")
        is_loose = item["kind"] == "chart" and not re.fullmatch(r"(19|20)\d\d", label)
        return abs(given - wanted) <= (CHART_TOLERANCE * abs(wanted) if is_loose else 0)

    return any(matches(plain(label)) for label in item["answers"])


def run(contender, folder, items, detail):
    answers, seconds, seen = {}, Counter(), set()
    for item in items:
        started = perf_counter()
        answers[item["id"]] = contender.answer([folder / item["image"]], item["question"], detail, TOKENS)[0][0]
        if item["image"] not in seen:
            seconds[item["kind"]] += perf_counter() - started
        seen.add(item["image"])
    return answers, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--detail", nargs="+", default=["low"], choices=["low", "auto", "high"])
    parser.add_argument("--contender", default="vlm", choices=CONTENDERS)
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON, such as {"precision": "fp32"}')
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth image")
    parser.add_argument("--answers", type=Path, help="save every answer in this JSON file")
    arguments = parser.parse_args()
    lines = (arguments.folder / "items.jsonl").read_text(encoding="utf-8").splitlines()
    items = sorted(map(json.loads, lines), key=lambda item: item["image"])
    images = sorted({item["image"] for item in items})[:: arguments.every]
    items = [item for item in items if item["image"] in images]
    kinds = Counter(item["kind"] for item in items)
    recorded = arguments.folder / "transformers-fp32-low.json"
    reference = json.loads(recorded.read_bytes()) if recorded.exists() else {}
    runs = {"reference, low": (reference, None)} if reference else {}
    for detail in arguments.detail:
        contender = CONTENDERS[arguments.contender](**arguments.settings)  # afresh, so that caches are empty
        runs[f"{arguments.contender}, {detail}"] = run(contender, arguments.folder, items, detail)
        print(f"{detail} done", file=sys.stderr)
    rows = []
    for name, (answers, seconds) in runs.items():
        right = Counter(item["kind"] for item in items if is_right(item, answers[item["id"]]))
        same = sum(answers[item["id"]].strip() == reference.get(item["id"], "").strip() for item in items) / len(items)
        times = ", ".join(f"{seconds[kind]:.1f}" for kind in kinds) + f"; {seconds.total():.1f}" if seconds else ""
        rows.append([name, *(right[kind] for kind in kinds), right.total(), f"{same:.0%}" if reference else "", times])
    header = ["", *(f"{kind} /{count}" for kind, count in kinds.items()), f"All /{len(items)}", "Same", "Seconds"]
    print(machine(), table(header, rows), sep="\n")
    if arguments.answers:
        arguments.answers.write_text(json.dumps({name: answers for name, (answers, _) in runs.items()}, indent=1))


if __name__ == "__main__":
    main()
