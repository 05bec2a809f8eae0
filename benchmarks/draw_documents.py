"""Draw a small question set for judging `--detail auto`: large images, with and without small text.

    python benchmarks/draw_documents.py OUTDIR [--seed N]

Writes OUTDIR/items.jsonl and OUTDIR/images/. Answers about text are known from the drawing; those about
the plain photos are model-labelled. The photos are enlarged samples, so they are softer than real ones.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vlm_pipeline.images.reading import read_image
from vlm_pipeline.samples import SAMPLES

CAMERA = (4032, 3024)
NAMES = ("Alvarez", "Becker", "Chopra", "Dubois", "Eriksen", "Fischer", "Gupta", "Hansen", "Ito", "Jensen")
CITIES = ("Lisbon", "Oslo", "Denver", "Nairobi", "Osaka", "Dublin", "Lima", "Perth", "Vienna", "Quebec")
GOODS = ("Rice", "Olive oil", "Tomatoes", "Yogurt", "Pasta", "Lemons", "Honey", "Green tea", "Butter")
STREETS = ("Juniper", "Harbor", "Linden", "Quarry", "Walnut", "Falcon")
TERMS = (
    "Goods remain the property of the seller until they have been paid for in full.",
    "Damage in transit must be reported to the carrier and to us in writing.",
    "Returned goods must be unused and in their original packaging.",
    "Please quote the number above in all letters and with every payment.",
)


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    kind: str
    questions: dict[str, list[str]]  # each with its accepted answers


class Sheet:
    def __init__(self, size: tuple[int, int], paper: str = "white", ink: str = "#1c1c1c") -> None:
        self.image = Image.new("RGB", size, paper)
        self.draw = ImageDraw.Draw(self.image)
        self.ink = ink

    def text(self, x: float, y: float, text: str, size: int, anchor: str = "la") -> None:
        self.draw.text((x, y), text, self.ink, ImageFont.load_default(size), anchor)

    def row(self, columns: tuple[int, ...], y: float, cells: tuple[str, ...], size: int) -> None:
        for x, cell in zip(columns, cells, strict=True):
            self.text(x, y, cell, size)


def money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def dashboard(rng: random.Random) -> Scene:
    sheet = Sheet((1920, 1080))
    sheet.draw.rectangle((0, 0, 240, 1080), "#eef1f6")
    sheet.draw.rectangle((0, 0, 1920, 56), "#c9d8f0")
    user, tickets = rng.choice(NAMES), str(rng.randint(120, 980))
    sheet.text(24, 16, "Order desk", 22)
    sheet.text(1890, 20, f"Signed in as {user}", 15, "ra")
    for line, label in enumerate(("Overview", "Orders", "Customers", "Stock", "Reports", "Settings")):
        sheet.text(28, 90 + 40 * line, label, 15)
    cards = (
        f"Open tickets: {tickets}",
        f"Refunds: {rng.randint(2, 60)}",
        f"Visitors: {rng.randint(2000, 9000)}",
    )
    sheet.row((290, 800, 1310), 100, cards, 16)
    columns = (290, 600, 950, 1300, 1620)
    sheet.row(columns, 170, ("Order", "Customer", "City", "Status", "Amount"), 15)
    for line in range(22):
        status = rng.choice(("Paid", "Packed", "Shipped"))
        cells = (
            f"#{5100 + line}",
            rng.choice(NAMES),
            rng.choice(CITIES),
            status,
            money(rng.randint(900, 90000)),
        )
        sheet.draw.line((280, 200 + 38 * line, 1880, 200 + 38 * line), "#dddddd")
        sheet.row(columns, 210 + 38 * line, cells, 14)
    questions = {"How many open tickets are there?": [tickets], "Who is signed in?": [user]}
    return Scene(sheet.image, "screenshot", questions)


def terminal(rng: random.Random) -> Scene:
    sheet = Sheet((1920, 1080), "#1e1f24", "#d8dadf")
    port, version = (
        str(rng.randint(3000, 9999)),
        f"{rng.randint(2, 9)}.{rng.randint(10, 40)}.{rng.randint(1, 9)}",
    )
    lines = [f"Loaded shard {city.lower()} in {rng.randint(5, 900)} ms" for city in rng.choices(CITIES, k=42)]
    lines[0], lines[30] = f"Starting server, version {version}", f"Listening on port {port}"
    for number, line in enumerate(lines):
        sheet.row((16, 100, 160), 16 + 24 * number, (f"09:14:{number + 10}", "INFO", line), 16)
    questions = {"Which port is the server listening on?": [port], "What is the server's version?": [version]}
    return Scene(sheet.image, "screenshot", questions)


def phone(rng: random.Random) -> Scene:
    sheet = Sheet((1170, 2532), "#f2f2f7")
    home, city = rng.sample(CITIES, 2)
    seat, code = f"{rng.randint(11, 38)}{rng.choice('ACDF')}", str(rng.randint(100_000, 999_999))
    sheet.row((90, 960), 50, ("9:41", "82%"), 44)
    sheet.text(60, 200, "Your trip", 96)
    fields = {"From": home, "To": city, "Passenger": rng.choice(NAMES), "Boarding": "14:35", "Seat": seat}
    for line, (label, value) in enumerate((fields | {"Class": "Economy", "Bags": "1"}).items()):
        y = 400 + 170 * line
        sheet.draw.rounded_rectangle((50, y, 1120, y + 145), 28, "white")
        sheet.text(95, y + 72, label, 46, "lm")
        sheet.text(1075, y + 72, value, 46, "rm")
    sheet.text(95, 1640, f"Booking number {code}", 33)
    sheet.text(95, 1695, "The gate closes twenty minutes before departure.", 33)
    sheet.draw.rounded_rectangle((50, 2220, 1120, 2370), 40, "#9cc7ff")
    sheet.text(585, 2295, "Check in", 52, "mm")
    return Scene(sheet.image, "screenshot", {"What is the seat?": [seat], "What is the booking number?": [code]})


def invoice(rng: random.Random) -> Scene:
    """A4 at 300 dpi, in 10 point type."""
    sheet = Sheet((2480, 3508))
    number, columns = str(rng.randint(10_000, 99_999)), (240, 1300, 1650, 2020)
    sheet.text(240, 240, f"{rng.choice(NAMES)} Wholesale", 100)
    sheet.text(240, 460, f"Invoice number: {number}", 42)
    sheet.text(240, 530, f"Deliver to: {rng.choice(NAMES)} Foods, {rng.choice(CITIES)}", 42)
    sheet.row(columns, 800, ("Item", "Quantity", "Price", "Amount"), 42)
    total = 0
    for line, item in enumerate(rng.sample(GOODS, 8)):
        quantity, price = rng.randint(2, 30), rng.randint(100, 900)
        total += quantity * price
        sheet.draw.line((240, 880 + 110 * line, 2240, 880 + 110 * line), "#999999", 3)
        sheet.row(columns, 910 + 110 * line, (item, str(quantity), money(price), money(quantity * price)), 42)
    sheet.row(columns[2:], 1850, ("Total due", money(total)), 42)
    for line, sentence in enumerate(TERMS):
        sheet.text(240, 2400 + 70 * line, sentence, 42)
    questions = {"What is the invoice number?": [number], "What is the total due?": [money(total)]}
    return Scene(sheet.image, "document", questions)


def receipt(rng: random.Random) -> Scene:
    sheet = Sheet((800, 1500), "#f7f5ef")
    cashier, prices = rng.choice(NAMES), {item: rng.randint(80, 1200) for item in rng.sample(GOODS, 9)}
    total = money(sum(prices.values()))
    sheet.text(400, 90, f"{rng.choice(STREETS).upper()} GROCERY", 56, "ma")
    sheet.text(400, 180, f"{rng.randint(2, 90)} Mill Road, {rng.choice(CITIES)}", 32, "ma")
    sheet.text(70, 290, f"Cashier: {cashier}", 34)
    for line, (item, price) in enumerate(prices.items()):
        sheet.text(70, 410 + 68 * line, item, 34)
        sheet.text(730, 410 + 68 * line, money(price), 34, "ra")
    sheet.draw.line((70, 1050, 730, 1050), sheet.ink, 2)
    sheet.text(70, 1090, "TOTAL", 42)
    sheet.text(730, 1090, total, 42, "ra")
    sheet.text(400, 1320, "Thank you. Please come again.", 32, "ma")
    return Scene(sheet.image, "document", {"What is the total?": [total], "Who was the cashier?": [cashier]})


def enlarged(sample: str) -> Image.Image:
    return ImageOps.fit(Image.fromarray(read_image(SAMPLES / sample)), CAMERA)


def lay_on(photo: Image.Image, sheet: Image.Image, height: int, centre: tuple[int, int], rng: random.Random) -> None:
    """Paste the sheet `height` pixels tall, seen at a slight angle."""
    sheet = sheet.resize((sheet.width * height // sheet.height, height), Image.Resampling.LANCZOS)
    corners = np.array([(0, 0), (sheet.width, 0), sheet.size, (0, height)], np.float32)
    tilt = np.array([rng.uniform(-0.05, 0.05) * height for _ in range(8)]).reshape(4, 2)
    placed = (corners - corners.mean(axis=0) + centre + tilt).astype(np.float32)
    matrix = cv2.getPerspectiveTransform(corners, placed)
    warped = Image.fromarray(cv2.warpPerspective(np.asarray(sheet.convert("RGBA")), matrix, photo.size))
    photo.paste(warped, mask=warped)


def through_camera(image: Image.Image, rng: random.Random) -> Image.Image:
    """Lens blur, light that falls off to one side, and sensor noise."""
    pixels = cv2.GaussianBlur(np.asarray(image), (0, 0), 1.3).astype(np.float32)
    pixels *= np.linspace(*rng.sample((1.0, 0.7), 2), image.width, dtype=np.float32)[:, None]
    pixels += 4 * np.random.default_rng(rng.getrandbits(32)).standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photographed(draw: Callable[[random.Random], Scene], height: int, rng: random.Random) -> Scene:
    scene, photo = draw(rng), enlarged("coffee.png")
    lay_on(photo, scene.image, height, (rng.randint(1700, 2300), 1512), rng)
    return Scene(through_camera(photo, rng), "document", scene.questions)


def street_sign(rng: random.Random) -> Scene:
    sign, photo = Sheet((900, 360), "#17603a", "white"), enlarged("rocket.jpg")
    street, exit_number = rng.choice(STREETS), str(rng.randint(12, 98))
    sign.draw.rounded_rectangle((12, 12, 888, 348), 24, outline="white", width=8)
    sign.text(450, 125, f"{street} Road", 125, "mm")
    sign.text(450, 265, f"Exit {exit_number}", 90, "mm")
    ImageDraw.Draw(photo).rectangle((2872, 2200, 2888, 3024), "#777777")
    lay_on(photo, sign.image, 150, (2880, 2200), rng)
    questions = {
        "Which road is named on the sign?": [f"{street} Road", street],
        "What is the exit number on the sign?": [exit_number, f"Exit {exit_number}"],
    }
    return Scene(through_camera(photo, rng), "sign", questions)


def plain_photo(sample: str, questions: dict[str, list[str]], rng: random.Random) -> Scene:
    return Scene(through_camera(enlarged(sample), rng), "photo", questions)


SCENES: dict[str, Callable[[random.Random], Scene]] = {
    "dashboard.png": dashboard,
    "terminal.png": terminal,
    "phone.png": phone,
    "invoice.png": invoice,
    "invoice-photo.jpg": partial(photographed, invoice, 2700),
    "receipt-near.jpg": partial(photographed, receipt, 2600),
    "receipt-far.jpg": partial(photographed, receipt, 1400),
    "sign.jpg": street_sign,
    "cat.jpg": partial(
        plain_photo,
        "chelsea.png",
        {"What animal is this?": ["cat"], "How many eyes can be seen?": ["2", "two"]},
    ),
    "cup.jpg": partial(
        plain_photo,
        "coffee.png",
        {
            "What drink is this?": ["coffee", "espresso"],
            "Which utensil is on the saucer?": ["spoon", "teaspoon"],
        },
    ),
}


def draw_all(folder: Path, seed: int) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / "items.jsonl").open("w", encoding="utf-8") as items:
        for name, draw in SCENES.items():
            scene, task = draw(random.Random(f"{seed} {name}")), Path(name).stem
            scene.image.save(folder / "images" / name, quality=90)
            for number, (question, answers) in enumerate(scene.questions.items()):
                item = {
                    "id": f"drawn-{task}-{number}",
                    "image": f"images/{name}",
                    "question": f"{question} Give a very brief answer.",
                    "answers": answers,
                    "kind": scene.kind,
                    "source": f"drawn, seed {seed}",
                    "task": task,
                }
                print(json.dumps(item), file=items)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw_all(arguments.outdir, arguments.seed)
