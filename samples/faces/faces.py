"""Save each face in a photo as an aligned crop. faces.yaml says where the model comes from.

Usage: python faces.py MODEL PHOTO FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tightrope import Pipeline

if len(sys.argv) != 4:
    sys.exit(__doc__)
model, photo, folder = map(Path, sys.argv[1:])
folder.mkdir(parents=True, exist_ok=True)
with Pipeline.load(Path(__file__).with_name("faces.yaml"), set={"models.yunet": model.resolve()}) as pipeline:
    for number, face in enumerate(pipeline.run(photo)["faces"]):
        path = folder / f"{photo.stem}-{number}.png"
        Image.fromarray(np.asarray(face.crop)).save(path)
        print(f"{path}: {face.score:.2f} at {[round(edge) for edge in face.box]}")
