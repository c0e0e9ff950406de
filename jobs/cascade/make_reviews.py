"""Writes 2,400 made-up reviews, since a cascade needs a few thousand records to gain."""

import csv
import itertools
from pathlib import Path

OPENINGS = ["", "Well, ", "Honestly, ", "So far, ", "In short, ", "Frankly, "]
THINGS = ["lamp", "kettle", "chair", "phone", "tent", "desk", "bike", "oven", "radio", "bag"]
VERBS = ["is", "was", "looks", "feels"]
VERDICTS = "great wonderful perfect excellent lovely awful terrible broken useless horrible"

reviews = itertools.product(OPENINGS, THINGS, VERBS, VERDICTS.split())
path = Path("out/cascade/reviews.csv")
path.parent.mkdir(parents=True, exist_ok=True)
with path.open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["id", "review"])
    for number, (opening, thing, verb, verdict) in enumerate(reviews, 1):
        writer.writerow([number, f"{opening}the {thing} {verb} {verdict}.".capitalize()])
