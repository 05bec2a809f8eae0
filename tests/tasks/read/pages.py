"""Small PDFs, and a model that answers about them from a script."""

from tests.scripted import scripted_pipeline
from vlm_pipeline.api import Model
from vlm_pipeline.images.reading import read_image

PROSE = [
    "The orchard gave 1,482 crates of apples in September, which is far more than the",
    "growers had expected after such a cold spring. Most of them went to the coopera-",
    "tive press at the river.",
]
MORE = ["Pears were picked two weeks later than usual, and kept well through the winter in", "the new cold store."]
JOINED = " ".join(PROSE).replace("- ", "")
ROWS = [("Fruit", "Crates", "Price"), ("Apples", "1482", "12.50"), ("Pears", "377", "18.25"), ("Plums", "96", "21.00")]
TABLE = "| Fruit | Crates | Price |\n| --- | --- | --- |\n" + "".join(f"| {' | '.join(row)} |\n" for row in ROWS[1:])


def text(lines, top, left=72, size=11, font="F1", state=""):
    """`top` is the first baseline, in points from the top of a Letter page."""
    shown = " ".join(f"({line}) '" for line in ([lines] if isinstance(lines, str) else lines))
    return f"q BT {state} /{font} {size} Tf {1.25 * size} TL {left} {792 - top + 1.25 * size} Td {shown} ET Q "


def field(top, settings, left=200, width=150):
    """A widget for `pdf`, beside text whose baseline is at `top`."""
    return f"/Rect [{left} {789 - top} {left + width} {803 - top}] {settings}"


def table(top):
    return "".join(text(column, top, 72 + 120 * at) for at, column in enumerate(zip(*ROWS, strict=True)))


def pdf(*contents, page="", claims="bfrange <61> <79> <0062>", fields=()):
    """F1 and F2 are Helvetica and its bold, F4 is Courier and F5 TeX's symbols. `fields` are the first page's widgets.

    F3 looks like F1, but has `claims` as its map to Unicode. By default, each letter claims to be the next.
    """
    kind, entries = claims.split(" ", 1)
    count = entries.count("<") // (3 if kind == "bfrange" else 2)
    cmap = f"1 begincodespacerange <00> <ff> endcodespacerange {count} begin{kind} {entries} end{kind}"
    fonts = {"F1": "/Helvetica", "F2": "/Helvetica-Bold", "F3": "/Helvetica /ToUnicode 3 0 R", "F4": "/Courier"}
    fonts["F5"] = "/CMSY10"
    named = " ".join(f"/{name} << /Type /Font /Subtype /Type1 /BaseFont {font} >>" for name, font in fonts.items())

    def stream(data):
        return f"<< /Length {len(data)} >>\nstream\n{data}\nendstream"

    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(contents)))
    widgets = " ".join(f"{4 + 2 * len(contents) + at} 0 R" for at in range(len(fields)))
    form = f"/AcroForm << /Fields [{widgets}] /DA (/F1 11 Tf 0 g) /DR << /Font << {named} >> >> >>" * bool(fields)
    objects = [f"<< /Type /Catalog /Pages 2 0 R {form} >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>"]
    objects.append(stream(f"begincmap {cmap} endcmap"))
    for content in contents:
        resources = f"/Resources << /Font << {named} >> >> /Contents {len(objects) + 2} 0 R"
        resources += f" /Annots [{widgets}]" * (bool(fields) and len(objects) == 3)
        objects += [f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {page} {resources} >>", stream(content)]
    objects += [f"<< /Type /Annot /Subtype /Widget /T (field {at}) {each} >>" for at, each in enumerate(fields)]
    data, entries = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        entries += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{each}\nendobj\n"
    size = len(objects) + 1
    ending = f"xref\n0 {size}\n{entries}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF\n"
    return (data + ending).encode("latin-1")


def scan(content):
    return read_image(pdf(content))


def tagged(tag, content, top=0, bottom=500, left=0, right=500):
    return f"<{tag}><loc_{left}><loc_{top}><loc_{right}><loc_{bottom}>{content}</{tag}>\n"


def scripted_reader(*answers, doctags=True):
    """Gives each answer in turn, after any start that it is given, and then nothing."""
    left = list(answers)

    def script(prompt, options):
        yield options.answer_start
        answer = left.pop(0) if left else ""
        yield from answer.splitlines(keepends=True) if isinstance(answer, str) else answer

    pipeline = scripted_pipeline(script, context_length=8192)
    pipeline.decoder.writes_doctags = doctags
    pipeline.vision.auto_detail = "high" if doctags else "auto"
    model = Model(pipeline)
    model.requests = pipeline.decoder.requests
    return model
