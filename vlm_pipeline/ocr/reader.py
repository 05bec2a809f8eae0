"""Turns a picture into lines and words."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import TypeVar

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Quad
from vlm_pipeline.ocr.detection import Core, Detector
from vlm_pipeline.ocr.finding import find_cores, is_mostly_blank, main_direction, runs_along, scale_for, ways_to_read
from vlm_pipeline.ocr.geometry import Ribbon
from vlm_pipeline.ocr.lines import SURE, Attempt, read_line
from vlm_pipeline.ocr.page import PageText, PrintedLine
from vlm_pipeline.ocr.recognition import Recogniser
from vlm_pipeline.ocr.scripts import LEGIBLE, judge
from vlm_pipeline.ocr.spelling import Speller
from vlm_pipeline.ocr.strays import NUMBER, find_strays, is_stack, usual_height

Given = TypeVar("Given")
Result = TypeVar("Result")

SAMPLE_LINES = 4  # They show which way up the page is, and how wide its letters are.
MIN_LEAD = 0.1  # Of the merit of lines when turned over, for the page to count as upside down.
MIN_TURNED_ASPECT, PIECE_ASPECT = 3, 6  # A shorter line, such as 69 or NO, may read well either way up.
MAX_TURNED_SHARE = 0.3
# Wider letters keep their faint points. A page whose cores are fewer thicknesses long can afford them.
SHORT_PAGE, ROOMY = 1000, 1.2
CERTAIN = 0.95  # No other way to read a line is tried once one has this merit.
GLANCE_PIXELS, CLOSER_PIXELS, GLANCE_LINES = 75_000, 400_000, 2
PAGE_LINES, SIGN_CONFIDENCE = 6, 0.6


class TextReader:
    """Reads the print in pictures. Several threads may use it at once."""

    def __init__(self, detector: Detector, recogniser: Recogniser, threads: int = 1) -> None:
        self.detector = detector
        self.recogniser = recogniser
        self._threads = threads

    def read(self, rgb: Rgb) -> PageText:
        """The picture's lines and words, whichever way up it is."""
        cores = find_cores(self.detector, rgb)
        angle, sample = self._orient(rgb, cores)
        stretch = median([each.best_stretch for each in sample.values() if each.best_stretch] or [1])
        if sum(core.length / core.thickness for core in cores) < SHORT_PAGE:
            stretch *= ROOMY
        ways = dict(zip(cores, ways_to_read(cores, angle), strict=True))
        attempts = self._each(lambda core: sample.get(core) or self._read_best(rgb, stretch, ways[core]), cores)
        verdict = judge(self._with_strays(rgb, self._with_lines_turned_over(rgb, attempts), angle))
        speller = Speller([each.recognition for each in verdict.lines])
        spelt = (replace(each, recognition=speller.corrected(each.recognition)) for each in verdict.lines)
        lines = tuple(each.line() for each in spelt if each.confidence)
        return PageText(lines, round(angle, 2), verdict.unread, verdict.unknown_script)

    def read_lines(self, rgb: Rgb, quads: Iterable[Quad]) -> list[PrintedLine | None]:
        """Read the one line in each of these places, however doubtful it is. None stands where there is nothing."""

        def read(ribbon: Ribbon) -> PrintedLine | None:
            if min(ribbon.length, ribbon.height) < 1:
                return None
            attempt = read_line(self.recogniser, rgb, ribbon)
            return attempt.line() if attempt.confidence else None

        return self._each(read, [Ribbon.from_quad(quad) for quad in quads])

    def has_print(self, rgb: Rgb) -> bool:
        """Whether the picture seems to have print, at a small part of the cost of reading it."""
        # A page or a screenshot with little on it earns a closer look, which few photos then pay for.
        return self._glance(rgb, GLANCE_PIXELS) or (is_mostly_blank(rgb) and self._glance(rgb, CLOSER_PIXELS))

    def _glance(self, rgb: Rgb, pixels: int) -> bool:
        cores = sorted(self.detector.find(rgb, min(scale_for(rgb, pixels), 1)), key=lambda core: -core.length)
        # A page's lines are too small to be read at this size, but nothing else gives so many of them.
        if len(cores) >= PAGE_LINES and sum(core.length for core in cores) >= min(rgb.shape[:2]) / 2:
            return True
        attempts = (self._read_best(rgb, 1, ways) for ways in ways_to_read(cores[:GLANCE_LINES], 0))
        return any(each.confidence >= SIGN_CONFIDENCE and len(each.recognition.text.strip()) > 2 for each in attempts)

    def _orient(self, rgb: Rgb, cores: list[Core]) -> tuple[float, dict[Core, Attempt]]:
        """The angle of the print, and the lines that were read to find it.

        PP-OCR's own classifier judges each line alone, and turns over many that were the right way up.
        """
        angle = main_direction(cores)
        guides = sorted((core for core in cores if runs_along(core, angle)), key=lambda core: -core.length)
        guides = guides[: max(len(guides) // 2, SAMPLE_LINES)]
        sample = guides[:: max(len(guides) // SAMPLE_LINES, 1)][:SAMPLE_LINES]
        ribbons = [ways[0] for ways in ways_to_read(sample, angle)]
        attempts = self._each(partial(read_line, self.recogniser, rgb), ribbons)
        merit = fmean([each.merit for each in attempts] or [1])
        if merit < SURE:
            turned_merit = fmean(self._each(partial(self._merit_turned_over, rgb), ribbons))
            if turned_merit > max(merit + MIN_LEAD, LEGIBLE):
                angle += 180
                attempts = self._each(partial(read_line, self.recogniser, rgb), [each.reversed() for each in ribbons])
        return angle, dict(zip(sample, attempts, strict=True))

    def _read_best(self, rgb: Rgb, stretch: float, ways: list[Ribbon]) -> Attempt:
        attempts = []
        for ribbon in ways:
            attempts.append(read_line(self.recogniser, rgb, ribbon, stretch))
            if attempts[-1].merit > CERTAIN:
                break
        return max(attempts, key=lambda attempt: attempt.merit)

    def _with_lines_turned_over(self, rgb: Rgb, attempts: list[Attempt]) -> list[Attempt]:
        """Try the few doubtful lines upside down. If there are many, the script or the print is the cause."""

        def is_doubtful(attempt: Attempt) -> bool:
            return attempt.merit < SURE and attempt.ribbon.aspect >= MIN_TURNED_ASPECT

        def better(attempt: Attempt) -> Attempt:
            if not is_doubtful(attempt) or self._merit_turned_over(rgb, attempt.ribbon) < SURE:
                return attempt
            turned = read_line(self.recogniser, rgb, attempt.ribbon.reversed())
            return turned if turned.merit >= max(SURE, attempt.merit + MIN_LEAD) else attempt

        if sum(map(is_doubtful, attempts)) > MAX_TURNED_SHARE * len(attempts):
            return attempts
        return self._each(better, attempts)

    def _with_strays(self, rgb: Rgb, attempts: list[Attempt], angle: float) -> list[Attempt]:
        """Add the numbers that the detector missed, and put those that it stacked in the place of their stack."""
        height = usual_height([each.ribbon for each in attempts])
        stacks = [each for each in attempts if is_stack(each.ribbon, angle, height)]
        lines = [each for each in attempts if each not in stacks]
        ribbons = find_strays(rgb, [each.ribbon for each in lines], angle)
        strays = self._each(partial(read_line, self.recogniser, rgb), ribbons)
        numbers = [each for each in strays if each.merit >= SURE and NUMBER.fullmatch(each.recognition.text.strip())]
        for stack in stacks:
            inside = [each for each in strays if stack.ribbon.holds(each.ribbon)]
            # It may be a line that runs up the margin, whose letters seldom read as numbers when they lie sideways.
            if sum(each in numbers for each in inside) < max(0.6 * len(inside), 2):
                lines.append(stack)
                numbers = [each for each in numbers if each not in inside]
        return lines + numbers

    def _merit_turned_over(self, rgb: Rgb, ribbon: Ribbon) -> float:
        """How well the line reads upside down, judged by a short piece of it."""
        piece = Ribbon.from_quad(ribbon.quad(0, min(PIECE_ASPECT / ribbon.aspect, 1)))
        return read_line(self.recogniser, rgb, piece.reversed()).merit

    def _each(self, work: Callable[[Given], Result], items: list[Given]) -> list[Result]:
        if self._threads == 1 or len(items) < 2:
            return [work(item) for item in items]
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, items))
