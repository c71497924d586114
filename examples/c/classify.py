"""Prints what classify.c prints, from Python."""

import sys
from pathlib import Path

import kpad

tokens = [int(word) for word in sys.argv[1:]] or [3, 1, 4, 1, 5, 7]
model = kpad.compile(Path(__file__).with_name("classifier.onnxtxt"), shapes={"tokens": (1, 6)})
[probabilities] = model.run(None, {"tokens": [tokens]})
for probability in probabilities.flat:
    print(f"{probability:.9g}")
