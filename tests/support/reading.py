"""Pages of known text, and the OCR benchmark's models and score."""

import runpy
import textwrap

from PIL import Image, ImageDraw, ImageFont

from support.data import ROOT

_benchmark = runpy.run_path(str(ROOT / "benchmarks" / "ocr.py"))
character_f1, model_settings = _benchmark["character_f1"], _benchmark["model_settings"]


def a4_page(dpi=300, font=None, most_lines=None):
    """A page of the licence's text at 10 points, with margins of an inch, and its lines."""
    size = 10 * dpi / 72
    font = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
    page = Image.new("RGB", (round(8.27 * dpi), round(11.69 * dpi)), "white")
    text = " ".join((ROOT / "LICENSE").read_text().split())
    columns = int((page.width - 2 * dpi) * len(text) / font.getlength(text))
    lines = textwrap.wrap(text, columns)[: int((page.height - 2 * dpi) / (1.2 * size))][:most_lines]
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((dpi, dpi + 1.2 * size * number), line, "black", font)
    return page, lines
