"""`classify` and `ensemble` on real photos."""

import shutil

import pytest

from support.command import lines_of, named_budget, tightrope
from support.data import DATA, ROOT, needs_data
from support.memory import MiB

PHOTOS = DATA / "imagenet"


def bests(done):
    assert done.status == 0, done.stderr
    return [line["outputs"]["best"] for line in lines_of(done)]


@pytest.mark.slow
def test_the_first_run_of_the_readme_stays_inside_its_budget(tmp_path):
    try:
        done = tightrope(
            "run", "ensemble", *ROOT.glob("samples/coffee.*"), "--json", "--memory", "192MiB", cache=tmp_path
        )
    finally:
        shutil.rmtree(tmp_path)
    assert bests(done)[0][0]["label"] == "espresso"
    assert done.stderr.count("preparing") == 2
    assert done.peak_together <= 192 * MiB


@pytest.mark.slow
@needs_data
def test_classify_is_right():
    done = tightrope("run", "classify", PHOTOS, "--json", interval=0.1)
    synsets = (PHOTOS / "synsets.txt").read_text().split()
    right = [synsets[best[0]["index"]] in line["input"] for best, line in zip(bests(done), lines_of(done), strict=True)]
    assert len(right) == 200 and sum(right) >= 188


@pytest.mark.slow
@needs_data
def test_ensemble_gives_the_same_answers_in_any_budget():
    photos = sorted(PHOTOS.glob("*.JPEG"), key=lambda each: -each.stat().st_size)[:12]
    run = ["run", "ensemble", *photos, "--json"]
    refused = tightrope(*run, "--memory", "64MiB")
    assert (refused.status, refused.stdout) == (2, "")
    smallest = named_budget(refused.stderr)
    unlimited = bests(tightrope(*run, interval=0.1))
    for budget in (192 * MiB, 160 * MiB, smallest):
        done = tightrope(*run, "--memory", budget, interval=0.02)
        assert 0.8 * smallest < done.peak_together <= budget
        for best, wanted in zip(bests(done), unlimited, strict=True):
            assert best[0]["index"] == wanted[0]["index"]
            assert [each["score"] for each in best] == pytest.approx([each["score"] for each in wanted], abs=1e-4)


def test_bad_files_fail_alone_and_by_name(tmp_path):
    (photo,) = ROOT.glob("samples/coffee.*")
    bad = {
        "empty.jpg": b"",
        "words.jpg": b"hello",
        f"cut{photo.suffix}": photo.read_bytes()[: photo.stat().st_size * 6 // 10],
    }
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    names = [*bad, "missing.jpg"]
    done = tightrope("run", "classify", photo, *(tmp_path / name for name in names), photo, "--json")
    first, *failed, last = lines_of(done)
    assert done.status == 1 and first == last and "outputs" in first
    assert all(name in line["error"] for name, line in zip(names, failed, strict=True))
