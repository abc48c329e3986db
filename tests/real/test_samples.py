import itertools
import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.data import DATA, ROOT, needs_data
from support.memory import MiB
from support.reading import model_settings
from tightrope import Pipeline

SAMPLES = ROOT / "samples"
COFFEE = SAMPLES / "coffee.jpg"
YOLOX = f"--set=models.yolox={DATA / 'models/yolox-nano/yolox_nano.onnx'}"
YUNET = DATA / "models/yunet/yunet_n_dynamic.onnx"
SILERO = DATA / "models/silero-vad/silero_vad.onnx"
CARS = DATA / "video/car-detection.mp4"
CLIPS = [DATA / f"audio/sense_and_sensibility_01_austen_64kb-{number}.wav" for number in ("0870", "0880")]


def script(path, *arguments):
    return subprocess.run([sys.executable, path, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_the_chain_gives_what_the_whole_model_does(run_cli, tmp_path):
    chain = shutil.copytree(SAMPLES / "chain", tmp_path / "chain", ignore=shutil.ignore_patterns("*.onnx", "*.txt"))
    script(chain / "split.py")
    (line,), done = run_cli(chain / "chain.yaml", COFFEE, "--memory", "192MiB")
    with Pipeline.load("classify") as whole:
        for ours, theirs in zip(line["outputs"]["best"], whole.run(COFFEE)["best"], strict=True):
            assert (ours["label"], ours["score"]) == (theirs.label, pytest.approx(theirs.score, rel=1e-3))
    assert done.peak <= 192 * MiB
    assert script(chain / "chain.py", COFFEE) == f"{COFFEE}: espresso (1.00)\n"


@needs_data
def test_yolox_sees_every_nth_frame(run_cli):
    lines, done = run_cli(SAMPLES / "video/yolox.yaml", DATA / "video/bottle-detection.mp4", YOLOX, "--every=200")
    assert [line["frame"] for line in lines] == list(range(0, 1189, 200))
    assert all("bottle" in {each["label"] for each in line["outputs"]["objects"]} for line in lines)
    assert all(line.startswith("preparing") for line in done.stderr.splitlines())


@needs_data
def test_a_damaged_video_is_reported_without_ffmpegs_own_messages(tmp_path):
    data = bytearray(CARS.read_bytes())
    data[len(data) // 4 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 4)
    (tmp_path / "clip.mp4").write_bytes(data)
    command = ["run", SAMPLES / "video/yolox.yaml", tmp_path / "clip.mp4", YOLOX, "--every=200", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", "from tightrope.cli import main; main()", *command], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "is damaged" in done.stdout
    assert "[h264" not in done.stdout + done.stderr


@pytest.mark.slow
@needs_data
def test_a_face_moved_and_enlarged_gives_the_same_crop(tmp_path):
    with Image.open(DATA / "formats/hopper.png") as photo:
        canvas = Image.new("RGB", (1400, 900), "grey")
        canvas.paste(photo.resize((384, 384)), (800, 300))
        canvas.save(tmp_path / "moved.png")
    printed = script(SAMPLES / "faces/faces.py", YUNET, DATA / "formats/hopper.png", tmp_path)
    assert printed.endswith("hopper-0.png: 0.86 at [41, 26, 84, 77]\n")
    script(SAMPLES / "faces/faces.py", YUNET, tmp_path / "moved.png", tmp_path)
    first, moved = (Image.open(tmp_path / f"{name}-0.png") for name in ("hopper", "moved"))
    assert first.size == (112, 112)
    # Coarsely, since the model's landmarks differ by a few pixels.
    assert np.corrcoef(np.ravel(first.reduce(16)), np.ravel(moved.reduce(16)))[0, 1] > 0.9


@needs_data
def test_interleaved_voice_streams_give_what_each_gives_alone():
    chunks = runpy.run_path(str(SAMPLES / "voice/voice.py"))["chunks"]
    with Pipeline.load(SAMPLES / "voice/silero.yaml", set={"models.silero": SILERO}) as pipeline:
        alone = [[each["speech"].item() for each in pipeline.stream().map(chunks(clip))] for clip in CLIPS]
        streams, futures = [pipeline.stream() for _ in CLIPS], [[] for _ in CLIPS]
        for pair in itertools.zip_longest(*map(chunks, CLIPS)):
            for stream, chunk, own in zip(streams, pair, futures, strict=True):
                if chunk is not None:
                    own.append(stream.submit(chunk))
        together = [[each.result()["speech"].item() for each in own] for own in futures]
    assert (sum(each > 0.5 for each in alone[0]), len(alone[0])) == (204, 221)
    assert together == [pytest.approx(each, abs=1e-5) for each in alone]


@needs_data
def test_the_voice_script_prints_the_spans_of_speech():
    spans = [line.split() for line in script(SAMPLES / "voice/voice.py", SILERO, CLIPS[0]).splitlines()]
    assert sum(float(end) - float(start) for start, _, end, _ in spans) == pytest.approx(204 * 0.032, abs=0.02)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("tokenizers") and not os.environ.get("TIGHTROPE_TEST_ALL"), reason="no tokenizers")
def test_the_nearest_sentence_comes_first():
    sentences = ["It may rain.", "The cafe serves coffee and tea.", "word " * 1000]
    printed = script(SAMPLES / "sentences/search.py", "Where can I get a hot drink?", *sentences)
    assert printed.splitlines()[0].endswith(sentences[1])


@needs_data
@pytest.mark.slow
def test_each_car_keeps_one_id_and_is_named_once_and_logged(run_cli):
    lines, done = run_cli(SAMPLES / "camera/camera.yaml", CARS, YOLOX, "--every=2")
    assert done.peak <= 320 * MiB
    frames = [line["outputs"]["objects"] for line in lines]
    named = [seen["id"] for objects in frames for seen in objects if seen["name"]]
    assert named == sorted({seen["id"] for objects in frames for seen in objects})
    command = [sys.executable, SAMPLES / "camera/events.py"]
    log = subprocess.run(command, input=done.stdout, check=True, stdout=subprocess.PIPE, text=True).stdout
    # Four cars drive through the picture. After them the detector sees a kite in the asphalt.
    arrivals = [float(row.split(",")[0]) for row in log.splitlines() if ",arrived," in row]
    assert [round(time) for time in arrivals if time < 28] == [5, 16, 16, 26]


@needs_data
@pytest.mark.skipif(not find_spec("rapidocr") and not os.environ.get("TIGHTROPE_TEST_ALL"), reason="no OCR models")
@pytest.mark.slow
def test_the_library_is_searched_by_tags_text_faces_and_looks(run_cli, tmp_path):
    photos, results = tmp_path / "photos", tmp_path / "library.jsonl"
    photos.mkdir()
    for path in (COFFEE, DATA / "formats/hopper.png", DATA / "formats/hopper.jpg", DATA / "ocr/en.jpg"):
        shutil.copy(path, photos)
    settings = [f"--set=nodes.text.set.{name}={path}" for name, path in model_settings().items()]
    settings += [f"--set=models.yunet={YUNET}", "--output", results, "--update"]
    _, done = run_cli(SAMPLES / "library/library.yaml", photos, *settings)
    assert done.peak <= 320 * MiB

    def found(*arguments):
        return [Path(line).name for line in script(SAMPLES / "library/search.py", results, *arguments).splitlines()]

    assert found("espresso") == ["coffee.jpg"]
    assert found("shot", "analysis") == ["en.jpg"]
    assert found('espresso" OR "shot') == []
    assert found("--faces", "1") == ["hopper.jpg", "hopper.png"]
    assert found("--like", photos / "hopper.png", "--most", "2") == ["hopper.png", "hopper.jpg"]
    (photos / "coffee.jpg").unlink()
    assert run_cli(SAMPLES / "library/library.yaml", photos, *settings)[0] == []
    assert found("espresso") == []
