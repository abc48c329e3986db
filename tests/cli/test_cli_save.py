"""`run --save` and `run --partial`."""

import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

PICTURES = """\
inputs: {photo: image}
nodes:
  rgb:     {op: decode}
  pixels:  {op: normalize}
  classes: {op: argmax, axis: 1}
  mask:    {op: to_mask}
  listed:  {for_each: pixels, outputs: {picture: rgb}}
outputs: [rgb, mask, listed]
"""
TONES = """\
inputs: {words: text}
nodes:
  parts: {op: sentences}
  each:
    for_each: parts
    nodes:
      samples: {op: python, call: "tones.py:tone"}
      sound:   {op: to_audio, rate: 8000}
  sound: {op: join}
  text:  {op: python, call: "steps.py:loud", in: words}
outputs: [parts, sound, text]
partial: [parts, sound, text]
"""


@pytest.fixture
def tones(tightrope):
    Path("tones.yaml").write_text(TONES)
    Path("tones.py").write_text("import numpy\ndef tone(text):\n    return numpy.full(100 * len(text), 0.5, 'f')\n")


def samples_of(path):
    with wave.open(path) as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 1)
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").tolist()


def test_pictures_and_masks_become_files_and_none_is_replaced_or_read_as_an_input(tightrope):
    Path("pictures.yaml").write_text(PICTURES)
    Path("photos").mkdir()
    pixels = np.random.default_rng(0).permuted(np.full((5, 7, 3), [10, 100, 200], np.uint8), axis=2)
    Image.fromarray(pixels).save("photos/cat.png")
    for ending in ("", "~1"):
        (line,) = tightrope.here("run", "pictures.yaml", "photos", "--save", "photos/saved", "--json").lines
        rgb, mask, (listed,) = line["outputs"].values()
        assert (rgb, listed["picture"]) == tuple(
            f"photos/saved/cat-{n}{ending}.png" for n in ("rgb", "listed-picture-0")
        )
        assert np.array_equal(Image.open(rgb), pixels)
        assert np.array_equal(Image.open(mask), pixels.argmax(axis=2))


def test_sound_is_saved_under_a_harmless_name(tightrope, tones):
    (line,) = tightrope.here("run", "tones.yaml", "../up/" * 100, "--save", "out", "--json").lines
    assert Path(line["outputs"]["sound"]).parent == Path("out")
    assert set(samples_of(line["outputs"]["sound"])) == {16384}


def test_pieces_come_before_their_items_line_and_add_up_to_it(tightrope, tones):
    words = "The first one is here. Then comes the second one."
    done = tightrope.here("run", "tones.yaml", words, "bad", "--partial", "--json", "--save", "out", "-o", "out.jsonl")
    *pieces, whole = (line for line in done.lines if line["input"] == words)

    def pieces_of(name):
        return [line["partial"][name] for line in pieces if name in line["partial"]]

    assert pieces_of("parts") == whole["outputs"]["parts"]
    assert "".join(pieces_of("text")) == whole["outputs"]["text"] == words.upper()
    assert [sample for path in pieces_of("sound") for sample in samples_of(path)] == samples_of(
        whole["outputs"]["sound"]
    )
    assert (done.status, "a bad word" in done.lines[-1]["error"]) == (1, True)
    assert "partial" not in Path("out.jsonl").read_text()


def test_a_table_prints_growing_text_once(tightrope, tones):
    out = tightrope.here("run", "tones.yaml", "a", "b\x1b", "--partial").out
    assert (out.count(" A\n"), out.count("B\\x1b\n"), out.count("s of sound")) == (1, 1, 2)
