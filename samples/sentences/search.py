"""Rank sentences by how near they are in meaning to a question.

Usage: python search.py QUESTION SENTENCE...
"""

import sys
from pathlib import Path

from tightrope import Pipeline

if len(sys.argv) < 3:
    sys.exit(__doc__)
with Pipeline.load(Path(__file__).with_name("sentences.yaml")) as pipeline:
    question, *vectors = (result["vector"][0] for result in pipeline.map(sys.argv[1:]))
scores = [question @ vector for vector in vectors]
for score, sentence in sorted(zip(scores, sys.argv[2:], strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
