"""The built-ins that listen, answer and speak, with their real models, from an empty cache and inside their budgets."""

import runpy
import wave

import pytest

from support.data import DATA, ROOT, needs_data
from support.memory import MiB

pytestmark = pytest.mark.slow

CLIPS = [DATA / "audio" / f"sense_and_sensibility_01_austen_64kb-{number}.wav" for number in ("0870", "0880")]
QUESTION = "Why is the sky blue?"
# The start of what PyTorch's greedy decoding gives for SmolLM2-135M-Instruct in 32 bits.
ANSWER = (
    "The sky is blue because of a process called Rayleigh scattering. This is the scattering of light by tiny "
    "particles in the atmosphere, specifically nitrogen and oxygen molecules."
)
word_errors = runpy.run_path(str(ROOT / "benchmarks" / "speech.py"))["word_errors"]


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    """Starts empty, so that the first test of each model also prepares it inside the budget."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIGHTROPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def outputs_within(run_cli, own_cache):
    def run(mebibytes, *arguments):
        lines, done = run_cli(*arguments, f"--memory={mebibytes}MiB")
        assert done.peak_together <= mebibytes * MiB
        return [line["outputs"] for line in lines]

    return run


def words_of(clip):
    return clip.with_suffix(".txt").read_text()


@needs_data
@pytest.mark.parametrize(("mebibytes", "precision"), [(256, "original"), (224, "int8")])
def test_transcribe_gives_both_clips_words(outputs_within, mebibytes, precision):
    results = outputs_within(mebibytes, "transcribe", *CLIPS, "--precision", precision)
    wrong = [word_errors(result["text"], words_of(clip))[0] for result, clip in zip(results, CLIPS, strict=True)]
    assert wrong == [0, 0]


@needs_data
def test_minutes_of_speech_lose_few_words_at_the_joins(outputs_within, tmp_path):
    clips = CLIPS * 12
    with wave.open(str(tmp_path / "long.wav"), "wb") as joined:
        joined.setparams((1, 2, 16000, 0, "NONE", ""))
        for clip in clips:
            with wave.open(str(clip)) as part:
                joined.writeframes(part.readframes(part.getnframes()))
    (result,) = outputs_within(256, "transcribe", tmp_path / "long.wav")
    wrong, wanted = word_errors(result["text"], " ".join(map(words_of, clips)))
    assert len(result["segments"]) > 3
    assert wrong < 0.1 * wanted


def test_chat_gives_pytorchs_tokens(outputs_within):
    (result,) = outputs_within(320, "chat", QUESTION, "--set", "nodes.tokens.max_tokens=40")
    assert result["text"].startswith(ANSWER)


@needs_data
def test_the_assistant_answers_aloud_and_transcribe_understands_it(outputs_within, tmp_path):
    (answer,) = outputs_within(320, "assistant", CLIPS[1], "--save", tmp_path, "--set", "nodes.tokens.max_tokens=48")
    assert word_errors(answer["heard"], words_of(CLIPS[1]))[0] == 0
    (heard,) = outputs_within(256, "transcribe", answer["sound"])
    wrong, wanted = word_errors(heard["text"], answer["reply"])
    assert wanted > 20
    assert wrong < wanted / 3  # The voice varies from run to run.
