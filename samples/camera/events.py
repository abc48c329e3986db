"""Turn the lines of camera.yaml into a CSV log, with a row when an object arrives and another when it has left.

Usage: tightrope run camera.yaml CAMERA... --json | python events.py >> events.csv
The columns are the time, the camera, the event, the object's id, its label and its name.
"""

import csv
import json
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

LEAST_SIGHTINGS = 3  # Fewer are taken for the detector's mistake.
PATIENCE = 30  # As that of `track`: after more frames than this without an object, its id never comes again.


@dataclass
class Visit:
    """What is known of one object so far."""

    name: str
    first_seen: str
    last_seen: str = ""
    frames_unseen: int = 0
    labels: Counter[str] = field(default_factory=Counter)


def log(camera: str, event: str, number: int, visit: Visit) -> None:
    if visit.labels.total() >= LEAST_SIGHTINGS:
        ((label, _),) = visit.labels.most_common(1)
        when = visit.first_seen if event == "arrived" else visit.last_seen
        csv.writer(sys.stdout).writerow([when, as_text(camera), event, number, as_text(label), as_text(visit.name)])
        sys.stdout.flush()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from taking the cell for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def take_frame(line: dict, visits: dict[int, Visit]) -> None:
    camera, now = line["input"], line.get("clock") or f"{line['time']:.2f}"  # A video file has no clock.
    for visit in visits.values():
        visit.frames_unseen += 1
    for seen in line["outputs"]["objects"]:
        visit = visits.setdefault(seen["id"], Visit(seen["name"] or "", now))
        visit.last_seen, visit.frames_unseen = now, 0
        visit.labels[seen["label"]] += 1
        if visit.labels.total() == LEAST_SIGHTINGS:
            log(camera, "arrived", seen["id"], visit)
    for number in [number for number, visit in visits.items() if visit.frames_unseen > PATIENCE]:
        log(camera, "left", number, visits.pop(number))


def main() -> None:
    visits_by_camera: dict[str, dict[int, Visit]] = defaultdict(dict)
    with suppress(KeyboardInterrupt):
        for line in map(json.loads, sys.stdin):
            if "outputs" in line and "frame" in line:
                take_frame(line, visits_by_camera[line["input"]])
    for camera, visits in visits_by_camera.items():
        for number, visit in visits.items():
            log(camera, "last seen", number, visit)


if __name__ == "__main__":
    main()
