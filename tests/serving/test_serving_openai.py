"""OpenAI's routes, through the `openai` package's own client."""

import base64
import io
import json
import wave

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.data import DATA, needs_data
from support.memory import MiB
from support.servers import Server, need

STEPS = """\
import numpy

def roles(conversation):
    return " ".join(f"{message['role']}: {message['content']}" for message in conversation.messages)

def tone(text):
    if "bad" in text:
        raise ValueError("a bad word")
    return 0.5 * numpy.sin(numpy.arange(8000, dtype="f") / 4)

def lines(_):
    return [{"start": 0.0, "end": 1.5, "text": "a <b>"}, {"start": 3661.0, "end": 3662.25, "text": "c"}]
"""
PIPELINES = {
    "roles": "inputs: {x: text}\nnodes:\n  text: {op: python, call: 'voice_steps.py:roles'}\n",
    "tones": """\
inputs: {x: text}
nodes:
  parts: {op: sentences}
  each:
    for_each: parts
    nodes:
      samples: {op: python, call: "voice_steps.py:tone"}
      part:    {op: to_audio, rate: 8000}
  sound: {op: join}
partial: [sound]
""",
    "lines": """\
inputs: {x: audio}
nodes:
  segments: {op: python, call: "voice_steps.py:lines"}
  text:     {op: join, field: text}
outputs: [text, segments]
""",
}
TWO_SENTENCES = "The first one is here. Then comes the second one."


def client_of(server, key="sesame"):
    return need("openai").OpenAI(base_url=f"http://{server.http}/v1", api_key=key, max_retries=0)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def small(folder):
    need("soundfile")
    (folder / "voice_steps.py").write_text(STEPS)
    for name, text in PIPELINES.items():
        (folder / f"{name}.yaml").write_text(text)
    with Server(folder, *(f"{name}.yaml" for name in PIPELINES), "--memory", "256MiB", token="sesame") as running:
        yield running
        running.wait_for(0)
        assert (running.metric("tightrope_request_memory_bytes"), running.peak <= 256 * MiB) == (0, True)


@pytest.mark.slow
def test_a_chat_gets_its_messages_and_ends_at_a_stop(small):
    messages = [{"role": "developer", "content": "Be brief."}, *user([{"type": "text", "text": "Hi! Bye."}])]
    create = client_of(small).chat.completions.create
    assert create(model="roles", messages=messages).choices[0].message.content == "system: Be brief. user: Hi! Bye."
    chunks = list(create(model="roles", messages=messages, stream=True, stop=["Bye", "!"]))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "system: Be brief. user: Hi"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3), max_size=6), st.text("ab", min_size=1, max_size=4))
def test_no_part_of_a_stop_is_sent_however_the_text_is_cut(pieces, stop):
    need("starlette")
    from tightrope.serving.openai.chat import split_at_stop

    sent = held = ""
    for piece in pieces:
        ready, held, has_stopped = split_at_stop(held + piece, [stop])
        sent += ready
        if has_stopped:
            break
    assert sent + held == "".join(pieces).partition(stop)[0]


@pytest.mark.slow
def test_speech_comes_in_each_format(small):
    def spoken(**options):
        return client_of(small).audio.speech.create(model="tones", voice="any", input=TWO_SENTENCES, **options).content

    with wave.open(io.BytesIO(spoken())) as whole:
        assert (whole.getframerate(), whole.getnframes()) == (8000, 16_000)
        assert spoken(stream_format="audio")[44:] == whole.readframes(16_000)
    pcm = spoken(response_format="pcm")
    assert len(pcm) == 2 * 48_000
    *deltas, done = (
        json.loads(line[6:]) for line in spoken(response_format="pcm", stream_format="sse").splitlines()[::2]
    )
    assert (b"".join(base64.b64decode(delta["audio"]) for delta in deltas), done["type"]) == (pcm, "speech.audio.done")
    for name in ("mp3", "flac", "opus"):
        samples, rate = need("soundfile").read(io.BytesIO(spoken(response_format=name)))
        assert (len(samples) / rate, np.std(samples)) == pytest.approx((2, 0.35), rel=0.1)


@pytest.mark.slow
def test_a_transcription_comes_in_each_format(small):
    recording = client_of(small).audio.speech.create(model="tones", voice="any", input="Hello.").content

    def heard(**options):
        return client_of(small).audio.transcriptions.create(model="lines", file=("a.wav", recording), **options)

    assert heard().text == heard(response_format="text").strip() == list(heard(stream=True))[-1].text == "a <b> c"
    assert [segment.end for segment in heard(response_format="verbose_json").segments] == [1.5, 3662.25]
    assert heard(response_format="srt").endswith("\n\n2\n01:01:01,000 --> 01:01:02,250\nc\n\n")
    assert heard(response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt;\n")


@pytest.mark.slow
def test_refusals_are_the_clients_own_errors(small):
    openai, client = need("openai"), client_of(small)
    chat, speak, hear = client.chat.completions.create, client.audio.speech.create, client.audio.transcriptions.create
    assert [model.id for model in client.models.list()] == list(PIPELINES)
    for status, cause, call in (
        (401, "token", lambda: client_of(small, "wrong").models.list()),
        (401, "token", lambda: client_of(small, "wrong").chat.completions.create(model="roles", messages=user("a"))),
        (404, "did you mean 'roles'", lambda: chat(model="role", messages=user("a"))),
        (400, "only input is text", lambda: chat(model="lines", messages=user("a"))),
        (400, "gives text", lambda: chat(model="tones", messages=user("a"))),
        (400, "messages", lambda: chat(model="roles", messages=[])),
        (400, "messages", lambda: chat(model="roles", messages=user([{"type": "image_url"}]))),
        (400, "tools", lambda: chat(model="roles", messages=user("a"), tools=[{"type": "function"}])),
        (413, "limit for text", lambda: chat(model="roles", messages=user("a" * 2 * MiB))),
        (400, "a bad word", lambda: speak(model="tones", voice="a", input="bad", response_format="pcm")),
        (400, "response_format", lambda: speak(model="tones", voice="a", input="a", response_format="aac")),
        (400, "empty", lambda: hear(model="lines", file=("a.wav", b""), stream=True)),
    ):
        with pytest.raises(openai.APIStatusError) as refused:
            call()
        assert (refused.value.status_code, cause in refused.value.body["message"]) == (status, True), refused.value


@pytest.mark.slow
def test_a_failure_after_the_first_piece_is_not_taken_for_the_end(small):
    request = {"model": "tones", "input": "The first one is here. Then comes a bad one.", "stream_format": "sse"}
    answer = small.call("/v1/audio/speech", request)
    assert b"a bad word" in answer.body
    assert b"speech.audio.done" not in answer.body


@pytest.mark.slow
@needs_data
def test_the_client_transcribes_chats_and_speaks_with_the_built_ins(folder):
    options = ["--memory", "448MiB", "--set", "transcribe:models.whisper=hf://openai/whisper-tiny"]
    with Server(folder, "transcribe", "chat", "speak", *options) as server:
        client = client_of(server)
        with (DATA / "audio/sense_and_sensibility_01_austen_64kb-0880.wav").open("rb") as clip:
            assert "young man" in client.audio.transcriptions.create(model="transcribe", file=clip).text

        question = {"model": "chat", "messages": user("What is the capital of France?"), "max_tokens": 7}
        whole = client.chat.completions.create(**question)
        assert "Paris" in whole.choices[0].message.content
        assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 7)
        *chunks, last = client.chat.completions.create(**question, stream=True, stream_options={"include_usage": True})
        texts = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert ("".join(texts), len(texts) > 4, last.usage) == (whole.choices[0].message.content, True, whole.usage)

        text = "The weather is fine today, and we hope for good weather tomorrow."  # The voice varies from run to run.
        sound = client.audio.speech.create(model="speak", voice="any", input=text).content
        assert "weather" in client.audio.transcriptions.create(model="transcribe", file=("a.wav", sound)).text

        with client.chat.completions.create(model="chat", messages=user("Tell a long story."), stream=True) as story:
            next(story)
        server.wait_for(0)
        assert server.metric('tightrope_requests_total{pipeline="chat",protocol="http",status="499"}') == 1
        assert server.peak <= 448 * MiB
