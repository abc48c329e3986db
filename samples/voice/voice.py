"""Print when somebody speaks in a WAV file. silero.yaml says where the model comes from.

Usage: python voice.py MODEL WAV
"""

import itertools
import sys
import wave
from pathlib import Path

import numpy as np

from tightrope import Pipeline

RATE = 16000
OLD, NEW = 64, 512  # The model takes some samples from the chunk before, and then the new ones.


def chunks(path):
    """Read a WAV file as the overlapping chunks that the model takes."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise ValueError(f"{path} must be 16 kHz, mono and 16-bit")
        chunk = np.zeros((1, OLD), np.float32)
        while len(samples := np.frombuffer(file.readframes(NEW), "<i2")) == NEW:
            chunk = np.hstack([chunk[:, -OLD:], samples[None] / np.float32(32768)])
            yield chunk


def main(model, path):
    spec, start = Path(__file__).with_name("silero.yaml"), 0
    with Pipeline.load(spec, set={"models.silero": Path(model).resolve()}) as pipeline, pipeline.stream() as stream:
        verdicts = (result["speech"].item() > 0.5 for result in stream.map(chunks(path)))
        for is_speech, run in itertools.groupby(verdicts):
            end = start + len(list(run)) * NEW / RATE
            if is_speech:
                print(f"{start:.2f} to {end:.2f} s")
            start = end


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
