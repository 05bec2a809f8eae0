"""`vlm extract` on labelled receipts and invoices: python -m benchmarks.fields FOLDER

FOLDER holds the documents, labels.jsonl and score.py. The rules were developed on the rows of labels.jsonl with an even
index, counted from 0, so the odd ones say more about other documents.
"""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.report import machine, table

HALVES = {"even": slice(0, None, 2), "odd": slice(1, None, 2)}
EARLIER_SCHEMA = "shop, date date, total float"


def vlm(*arguments, checkout=None):
    """A command's output, and its CPU seconds with those of loading the model."""
    before = os.times()
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", cwd=checkout, env=environment)
    after = os.times()
    return done.stdout, after.children_user + after.children_system - before.children_user - before.children_system


def extracted(folder, labels, schema, flags):
    """Without a schema, each document gets the built-in one of its kind."""
    rows = []
    for kind in ("receipt", "invoice"):
        files = [folder / each["file"] for each in labels if (each["kind"] == "invoice") == (kind == "invoice")]
        if files:
            output, _ = vlm("extract", *files, "--schema", schema or kind, *flags)
            rows += [row | {"file": Path(row["path"]).name} for row in map(json.loads, output.splitlines())]
    return rows


def item_counts(labels, rows):
    """Of the labelled prices: how many were found, of how many, and how many amounts were given. Signs do not count."""
    by_file = {row["file"]: row.get("fields", {}).get("items") or [] for row in rows}
    found = labelled = given = 0
    for label in (each for each in labels if "item_prices" in each):
        truth = Counter(re.sub(r"\D", "", price).lstrip("0") for price in label["item_prices"])
        amounts = Counter(re.sub(r"\D", "", f"{each['amount']:.2f}").lstrip("0") for each in by_file[label["file"]])
        found, labelled, given = found + (truth & amounts).total(), labelled + truth.total(), given + amounts.total()
    return f"{found} of {labelled}, in {given}"


def summary(score, labels, rows):
    scores = score(labels, rows)
    shares = [scores["right"]["all"], scores["right_and_sure"], scores["silently_wrong"]]
    return [scores["fields"], *(f"{each:.1%}" for each in shares), item_counts(labels, rows)]


def right_answers(folder, flags):
    """Free answers about text in pictures: as the model wrote them, and once their numbers met the print."""
    labels = [json.loads(line) for line in (folder / "labels.jsonl").read_text("utf-8").splitlines()]
    words = runpy.run_path(str(folder / "score.py"))["words"]
    counts = Counter()
    for label in labels:
        question = f"{label['question']} Give a very brief answer."
        answer = json.loads(vlm("ask", "--image", folder / label["file"], "--prompt", question, "--json", *flags)[0])
        written = answer["text"]
        for short, whole in re.findall(
            r"wrote (\S+), which was completed from the print to (\S+)\.", str(answer["notes"])
        ):
            written = written.replace(whole, short)
        for name, text in (("as written", written), ("checked", answer["text"])):
            counts[name] += any(words(each) in words(text) for each in label["answers"])
    return f"Right of {len(labels)} questions: {dict(counts)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=HALVES, action="append", help="Default: both.")
    parser.add_argument("--schema", help=f'In place of the built-in ones, such as "{EARLIER_SCHEMA}, invoice_number?".')
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Only time three receipts beside a release.")
    parser.add_argument("--questions", type=Path, metavar="FOLDER", help="Also score free answers about text.")
    parser.add_argument("--threads", default=2)
    options = parser.parse_args()
    folder, flags = options.folder.resolve(), ["--threads", options.threads]
    labels = [json.loads(line) for line in (folder / "labels.jsonl").read_text("utf-8").splitlines()]
    print(machine())
    if options.against:
        files = [folder / each["file"] for each in labels[:3]]
        earlier = vlm("caption", *files, "--schema", EARLIER_SCHEMA, *flags, checkout=options.against)[1]
        now = vlm("extract", *files, "--schema", options.schema or "receipt", *flags)[1]
        print(f"CPU seconds: {now:.1f} against {earlier:.1f}, or {now / earlier:.2f} times as many.")
        return
    score = runpy.run_path(str(folder / "score.py"))["score"]
    halves = {half: labels[HALVES[half]] for half in options.half or HALVES}
    rows = [
        [half, *summary(score, each, extracted(folder, each, options.schema, flags))] for half, each in halves.items()
    ]
    print(table(["Rows", "Fields", "Right", "Right and not doubted", "Silently wrong", "Item prices found"], rows))
    if options.questions:
        print(right_answers(options.questions.resolve(), flags))


if __name__ == "__main__":
    main()
