"""`vlm read` on PDFs and on their scans, beside Granite-Docling elsewhere: python -m benchmarks.pages FOLDER

FOLDER holds NAME.pdf, its text as NAME.md, and score.py. `--parts peers` is slow, and its DocTags are exported by
docling-core. The text reader must be in the store.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from time import perf_counter

import pypdfium2
from PIL import Image

from benchmarks.contenders import DOCLING, THREADS, prepare_peer_files
from benchmarks.peers import timed_answers, worker
from benchmarks.report import machine, resident_megabytes, table
from vlm_pipeline.models.text_reader import load_text_reader
from vlm_pipeline.tasks.read.page_model import PAGE_PROMPT

PEERS = {"transformers": {"dtype": "bfloat16"}, "llama.cpp": {"encoder": "f16", "flash": True}}
PEER_TOKENS = 2500


def scan_of(pdf, folder):
    path = folder / f"{pdf.stem}.jpg"
    pypdfium2.PdfDocument(pdf)[0].render(scale=150 / 72).to_pil().convert("L").save(path, quality=80)
    return path


def read_with_vlm(files, folder):
    """The whole command, loading included."""
    output = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", "read", *files, "-o", output, "--threads", str(THREADS)]
    started = perf_counter()
    peak = os.wait4(subprocess.Popen(command).pid, 0)[2].ru_maxrss * 1024 / 1e6
    return perf_counter() - started, peak, [Path(output, f"{file.stem}.md").read_text("utf-8") for file in files]


def read_with_peer(name, settings, files):
    """All pages in one batch, once the model is loaded."""
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    with worker(name, settings | {"checkpoint": DOCLING, "batch": len(files)}) as pool:
        seconds, answers = pool.submit(timed_answers, files, PAGE_PROMPT, "high", PEER_TOKENS).result()
        peak = pool.submit(resident_megabytes, peak=True).result()
    pages = (
        DocTagsDocument.from_doctags_and_image_pairs([text], [Image.open(file)])
        for (text, *_), file in zip(answers, files, strict=True)
    )
    return seconds, peak, [DoclingDocument.load_from_doctags(page).export_to_markdown() for page in pages]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", default=["all"], choices=["all", "peers"])
    parser.add_argument("--every", type=int, default=6, metavar="N", help="the peers read every Nth page")
    parser.add_argument("--peers", type=json.loads, default=PEERS, help="the settings that benchmarks.peers chose")
    parser.add_argument("--half", choices=["even", "odd"], help="only every other page, counted from 0")
    arguments = parser.parse_args()
    pdfs = sorted(arguments.folder.glob("*.pdf"))
    pdfs = pdfs[arguments.half == "odd" :: 2] if arguments.half else pdfs
    score_page = runpy.run_path(arguments.folder / "score.py")["score_page"]
    rows = []
    load_text_reader()  # Without it, vlm would go on with the model alone.

    def record(name, files, seconds, peak, texts):
        truths = ((arguments.folder / f"{file.stem}.md").read_text("utf-8") for file in files)
        scores = [
            [each for each in part if each is not None] for part in zip(*map(score_page, truths, texts), strict=True)
        ]
        means = (f"{fmean(part):.3f}" if part else "" for part in scores)
        rows.append([name, len(files), *means, f"{seconds / len(files):.1f}", round(peak)])
        print(rows[-1], file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        scans = [scan_of(pdf, Path(folder)) for pdf in pdfs]
        subprocess.run([sys.executable, "-m", "vlm_pipeline.ui.cli", "pull", DOCLING], check=True, capture_output=True)
        if "all" in arguments.parts:
            record("vlm, PDFs", pdfs, *read_with_vlm(pdfs, folder))
            record("vlm, scans", scans, *read_with_vlm(scans, folder))
        if "peers" in arguments.parts:
            prepare_peer_files(DOCLING)
            some = scans[arguments.every - 1 :: arguments.every]
            record("vlm, scans", some, *read_with_vlm(some, folder))
            for name, settings in arguments.peers.items():
                record(f"{name}, scans", some, *read_with_peer(name, settings, some))
    print(machine(), table(["", "Pages", "Text", "Tables", "Seconds a page", "Peak MB"], rows), sep="\n")


if __name__ == "__main__":
    main()
