"""Audio in and out, through pipelines."""

import io
import shutil
import subprocess
import wave

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import lines_of, tightrope, written
from support.memory import MiB
from support.ops import allocated
from tightrope import InputError, Pipeline, PipelineError
from tightrope.nodes.ops.log_mel import LogMel
from tightrope.schemas.audio import Audio

soundfile = pytest.importorskip("soundfile")
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg to write the files")

READ = {"inputs": {"sound": "audio"}, "nodes": {"samples": {"op": "decode_audio"}}}
SPLIT = {
    "inputs": {"sound": "audio"},
    "nodes": {
        "stretches": {"op": "split_audio", "max_seconds": 3},
        "parts": {
            "for_each": "stretches",
            "nodes": {"samples": {"op": "decode_audio", "in": "item.audio"}},
            "outputs": {"start": "item.start", "end": "item.end", "samples": "samples"},
        },
    },
}


def words(rate, seconds=8):
    """A rising tone, in bursts of 0.7 s with 0.4 s between them."""
    time = np.arange(round(rate * seconds)) / rate
    loudness = np.sin(np.pi * np.minimum(time % 1.1 / 0.7, 1)) ** 2
    return (0.5 * loudness * np.sin(2 * np.pi * (200 + 10 * time) * time)).astype(np.float32)


def encoded(kind, rate=16000, channels=1):
    content = io.BytesIO()
    with soundfile.SoundFile(content, "w", rate, channels, format=kind) as file:
        for block in np.array_split(words(rate), 40):
            file.write(np.repeat(block[:, None], channels, axis=1))
    return content.getvalue()


def converted(path, *options):
    command = ["ffmpeg", "-v", "error", "-i", "-", *options, path]
    subprocess.run(command, input=encoded("WAV", 44100), check=True)
    return path


def error_of(samples, expected):
    return np.abs(samples.ravel()[: len(expected)] - expected).mean()


@pytest.fixture(scope="module")
def read():
    with Pipeline(READ) as pipeline:
        yield lambda sound: pipeline.run({"sound": sound})["samples"]


@pytest.fixture(scope="module")
def split():
    with Pipeline(SPLIT) as pipeline:
        yield lambda sound: pipeline.run({"sound": sound})["parts"]


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [("WAV", 16000, 1), ("WAV", 8000, 6), ("FLAC", 44100, 2), ("MP3", 22050, 2), ("OGG", 48000, 1)],
)
def test_any_format_gives_the_same_samples_whole_or_in_stretches(read, split, tmp_path, kind, rate, channels):
    (path := tmp_path / "no suffix").write_bytes(encoded(kind, rate, channels))
    samples = read(path)
    assert (samples.dtype, samples.shape) == (np.float32, (1, 128000))
    assert error_of(samples, words(16000)) < 0.01
    parts = split(path.read_bytes())
    assert len(parts) > 2
    assert error_of(np.concatenate([part.samples[0] for part in parts]), samples[0, :120000]) < 1e-3


@pytest.mark.slow
@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("memo.m4a", []),
        ("film.mp4", ["-f", "lavfi", "-i", "color=size=64x64:duration=8", "-c:v", "mpeg4"]),
        ("recorded.webm", ["-live", "1"]),
        ("no length.mp3", ["-q:a", "4", "-write_xing", "0"]),
    ],
)
def test_other_formats_are_read_to_their_end(read, split, tmp_path, name, options):
    pytest.importorskip("av")
    path = converted(tmp_path / name, *options)
    energy = np.square(words(16000)).sum()
    assert np.square(read(path)).sum() == pytest.approx(energy, rel=0.05)
    assert sum(np.square(part.samples).sum() for part in split(path.read_bytes())) == pytest.approx(energy, rel=0.05)


def test_samples_may_be_floats_or_integers_with_channels_on_either_axis(read):
    mono = words(8000, 2)
    stereo = np.stack([1.5 * mono, 0.5 * mono])
    for given_samples in (mono, mono.tolist(), stereo, stereo.T, (stereo.T * 32767).astype(np.int16)):
        assert error_of(read((given_samples, 8000)), words(16000, 2)) < 1e-3
    assert error_of(read(Audio(mono, 8000)), words(16000, 2)) < 1e-3


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_file_that_was_cut_off_fails(read, kind):
    content = encoded(kind)
    with pytest.raises(InputError, match="cut off"):
        read(content[: len(content) * 3 // 4])


@pytest.mark.parametrize(
    ("sound", "message"),
    [
        (b"", "is empty"),
        ("missing.wav", "missing.wav does not exist"),
        (b"Dear reader, this is a letter." * 9, "is not audio|is not a WAV"),
        (Audio(np.zeros(0), 8000).wav(), "has no sound"),
        (np.zeros(100), r"\(samples, rate\)"),
        ((np.zeros(100), 0), "samples a second"),
        ((np.zeros(100, np.int64), 8000), "int64"),
        ((np.full(100, np.nan), 8000), "not numbers"),
    ],
    ids=range(8),
)
def test_what_is_not_sound_is_explained(read, sound, message):
    with pytest.raises(InputError, match=message):
        read(sound)


def test_a_recording_past_max_seconds_is_refused_with_both_numbers():
    with Pipeline(READ | {"inputs": {"sound": {"type": "audio", "max_seconds": 5}}}) as pipeline:
        assert pipeline.run((words(8000, 5), 8000))["samples"].shape == (1, 80000)
        with pytest.raises(InputError, match=r"8\.00 seconds.*is 5"):
            pipeline.run(encoded("FLAC"))


@settings(max_examples=15)
@given(seconds=st.floats(0.3, 14), rate=st.sampled_from([8000, 11025, 16000]))
def test_stretches_are_cut_in_pauses_and_lose_nothing(split, seconds, rate):
    sound = words(rate, seconds)
    parts = split((sound, rate))
    assert all(0 < part.end - part.start <= 3.001 for part in parts)
    assert all(part.start % 1.1 > 0.65 or part.start % 1.1 < 0.05 for part in parts)
    energy = sum(np.square(part.samples).sum() for part in parts) / 16000
    assert energy == pytest.approx(np.square(sound).sum() / rate, rel=0.01)


def test_silence_and_hiss_are_left_out_but_quiet_speech_is_not(split):
    hiss = np.random.default_rng(0).normal(0, 0.02, 32000)
    assert split((np.zeros(99000), 16000)) == split((hiss, 16000)) == []
    assert len(split((words(16000, 2) / 200, 16000))) == len(split((words(16000, 2) / 5 + hiss, 16000))) == 1


def test_log_mel_puts_a_tone_in_its_band_within_its_stated_memory():
    op, tone = LogMel(), np.sin(2 * np.pi * 1000 * np.arange(480000) / 16000).astype(np.float32)[None]
    features = op.run(tone[:, :16000])
    assert features.shape == (1, 80, 3000)
    assert features[0, :, 50].argmax() == 26  # 1 kHz is 15 of the scale's 45.2 mels.
    assert np.ptp(features) == pytest.approx(2)
    assert np.ptp(features[..., 110:]) == 0
    assert allocated(op.run, tone) <= op.cost(tone)


def test_wrong_wiring_says_what_to_put_between():
    with pytest.raises(PipelineError, match="put a `decode_audio` node before it"):
        Pipeline(READ | {"nodes": {"mel": {"op": "log_mel"}}})
    nodes = READ["nodes"] | {"mel": {"op": "log_mel", "seconds": 2}}
    with Pipeline(READ | {"nodes": nodes}) as pipeline, pytest.raises(InputError, match="split_audio"):
        pipeline.run(encoded("WAV"))


def test_to_audio_clips_and_writes_a_wav_file():
    nodes = {"sound": {"op": "to_audio", "rate": 8000, "pause": 0.001}}
    with Pipeline({"inputs": {"samples": "tensor"}, "nodes": nodes}) as pipeline:
        sound = pipeline.run(np.array([[[0, 0.5, -3, 3]]], np.float32))["sound"]
    with wave.open(io.BytesIO(sound.wav())) as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 1)
        assert np.frombuffer(file.readframes(99), "<i2").tolist() == [0, 16384, -32767, 32767] + [0] * 8


@pytest.mark.slow
def test_a_recording_larger_than_the_budget_is_read_inside_it(tmp_path):
    with soundfile.SoundFile(tmp_path / "long.wav", "w", 16000, 1) as file:
        for _ in range(45):
            file.write(words(16000, 66))
    parts = SPLIT["nodes"]["parts"] | {"outputs": {"end": "item.end", "last": "samples.0.-1"}}
    spec = written(SPLIT | {"nodes": {"stretches": {"op": "split_audio"}, "parts": parts}}, tmp_path / "p.json")
    done = tightrope("run", spec, tmp_path / "long.wav", "--json", "--memory", "128MiB")
    assert lines_of(done)[0]["outputs"]["parts"][-1]["end"] == 45 * 66
    assert done.peak_together <= 128 * MiB
