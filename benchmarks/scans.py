"""The text reader and `vlm read` on real scans, beside RapidOCR: python -m benchmarks.scans DATA

DATA holds scans/ and receipts/, each with a labels.jsonl whose rows have `file`, `kind` and `text`, and scans/score.py.
The reader's rules were made on the even rows, counting from 0. Both readers run the same weights, each in a process of
its own. Their seconds leave out loading, and those of `vlm read` include it.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.report import machine, table

SETS = ("scans", "receipts")
READER, COMMAND, PEER = "The reader alone", "`vlm read`", "RapidOCR"


def own_reader(threads):
    import vlm_pipeline as vp
    from vlm_pipeline.models.text_reader import load_text_reader

    reader = load_text_reader(threads)
    return lambda file: "\n".join(line.text for line in reader.read(vp.read_image(file)).lines)


def rapidocr(threads):
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"EngineConfig.onnxruntime.intra_op_num_threads": threads, "Global.log_level": "error"})
    return lambda file: "\n".join(engine(file).txts or ())


def work(name, threads, output, *files):
    """Write each file's text into `output`, and print the seconds and the processor seconds that this took."""
    import cv2

    cv2.setNumThreads(int(threads))
    read = {READER: own_reader, PEER: rapidocr}[name](int(threads))
    started, processor_started = perf_counter(), process_time()
    for file in files:
        Path(output, f"{Path(file).stem}.md").write_text(read(file), "utf-8")
    print(perf_counter() - started, process_time() - processor_started)


def run(name, files, threads, output):
    """The seconds, the processor seconds and the peak megabytes."""
    if name == COMMAND:
        command = ["vlm_pipeline.ui.cli", "read", *files, "--output-dir", output, "--threads", str(threads)]
    else:
        command = ["benchmarks.scans", "--work", name, str(threads), output, *files]
    started = perf_counter()
    with tempfile.TemporaryFile() as printed:
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", *command], stdout=printed).pid, 0)
        seconds = perf_counter() - started, usage.ru_utime + usage.ru_stime
        if status:
            print(f"{name} ended with status {os.waitstatus_to_exitcode(status)}.", file=sys.stderr)
        printed.seek(0)
        if name != COMMAND:
            seconds = map(float, printed.read().split()[-2:])
    return *seconds, usage.ru_maxrss * 1024 / 1e6


def labels_of(folder, half, first):
    rows = [json.loads(line) for line in (folder / "labels.jsonl").read_text("utf-8").splitlines()]
    chosen = {"all": rows, "even": rows[::2], "odd": rows[1::2]}[half]
    return [row for row in chosen if "text" in row][:first]


def main():
    if sys.argv[1:2] == ["--work"]:
        return work(*sys.argv[2:])
    from tests.ocr.weights import rapidocr_models
    from vlm_pipeline.models.store import reader as stored_reader
    from vlm_pipeline.models.text_reader import load_text_reader
    from vlm_pipeline.runtime.progress import silent

    contenders = {"reader": READER, "read": COMMAND, "rapidocr": PEER}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--half", default="all", choices=("all", "even", "odd"))
    parser.add_argument("--first", type=int, metavar="N", help="only this many pages of each set")
    parser.add_argument("--only", nargs="+", default=list(contenders), choices=contenders)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if not stored_reader.location().is_dir():
        stored_reader.copy_from(rapidocr_models(), silent)
    load_text_reader(1)  # A first use compiles it.
    score = runpy.run_path(str(arguments.data / "scans" / "score.py"))["score"]
    rows = []
    for name in arguments.sets:
        labels = labels_of(arguments.data / name, arguments.half, arguments.first)
        files = [str(arguments.data / name / label["file"]) for label in labels]
        for contender in map(contenders.get, arguments.only):
            with tempfile.TemporaryDirectory() as output:
                seconds, processor_seconds, peak = run(contender, files, arguments.threads, output)
                scores = score(labels, Path(output))
            overall = scores["words"].pop("all")
            kinds = ", ".join(f"{kind} {f1}" for kind, f1 in scores["words"].items())
            times = (f"{each / len(files):.2f}" for each in (seconds, processor_seconds))
            rows.append([f"{len(files)} {name}", contender, overall, scores["numbers"], *times, f"{peak:.0f}", kinds])
    header = ["Pages", "", "Word F1", "Number F1", "Seconds a page", "Processor seconds", "Peak MB", "Word F1 by kind"]
    print(machine(), table(header, rows), sep="\n")
    return None


if __name__ == "__main__":
    main()
