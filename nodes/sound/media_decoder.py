"""The program that media.py runs, on the file that is its standard input. It imports nothing of Tightrope's.

    media_decoder.py HEAP_BYTES                   prints the sound's rate, and its length in frames
    media_decoder.py HEAP_BYTES RATE START STOP   writes those frames as mono float32

On failure its last line of errors is the rest of a sentence that starts with the file's name.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

# Playlists and the like are left out, since they make FFmpeg open other files and addresses.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
_SAMPLE_BYTES = 4
_LEAD_IN_SECONDS = 1  # A decoder needs some earlier packets before its output is right.
_GAP_SECONDS = 0.1  # A smaller difference from a packet's time is rounding.
_MISSING_SECONDS = 0.5


def _limit_heap(nbytes: int) -> None:
    if sys.platform == "linux":
        import resource

        limit = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE + nbytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _seconds(stream: AudioStream, ticks: int | None) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _print_length(container: InputContainer, stream: AudioStream) -> None:
    """Go by the packets, since a recorder that writes as it goes states no length."""
    stated = _seconds(stream, stream.duration) if "mp4" in container.format.name else 0
    ends = (packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None)
    seconds = max(0, _seconds(stream, max(ends, default=0)) - _seconds(stream, stream.start_time))
    if seconds < stated - _MISSING_SECONDS:
        sys.exit(f"is cut off after {seconds:.1f} of its {stated:.1f} seconds")
    print(stream.rate, round(seconds * stream.rate))


def _blocks(container: InputContainer, stream: AudioStream, rate: int) -> Iterator[tuple[int, bytes]]:
    """Give each block of samples, after the number of its first frame."""
    resampler = av.AudioResampler("flt", "mono", rate)
    position = None
    for frame in container.decode(stream):
        stated = round((_seconds(stream, frame.pts) - _seconds(stream, stream.start_time)) * rate)
        if position is None or (frame.pts is not None and abs(stated - position) > _GAP_SECONDS * rate):
            position = stated
        for block in resampler.resample(frame):
            yield position, bytes(block.planes[0])[: block.samples * _SAMPLE_BYTES]
            position += block.samples


def _write_frames(container: InputContainer, stream: AudioStream, rate: int, start: int, stop: int) -> None:
    if start > _LEAD_IN_SECONDS * rate and stream.time_base:
        ticks = int((start / rate - _LEAD_IN_SECONDS) / stream.time_base)
        container.seek((stream.start_time or 0) + ticks, stream=stream)
    output, position = sys.stdout.buffer, start
    for first, block in _blocks(container, stream, rate):
        while position < min(first, stop):  # A gap in the track is silence.
            gap = min(first, stop, position + rate) - position
            position += output.write(bytes(gap * _SAMPLE_BYTES)) // _SAMPLE_BYTES
        if position >= stop:
            return
        wanted = block[(position - first) * _SAMPLE_BYTES : (stop - first) * _SAMPLE_BYTES]
        position += output.write(wanted) // _SAMPLE_BYTES


def _main(heap_bytes: int, *wanted: int) -> None:
    _limit_heap(heap_bytes)
    try:
        container = av.open(sys.stdin.buffer, "r", container_options={"format_whitelist": _FORMATS})
    except (av.FFmpegError, OSError):
        sys.exit("is not audio, or is damaged or cut off")
    if not container.streams.audio:
        sys.exit("has no sound in it")
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        sys.exit("has sound in a format that FFmpeg cannot decode")
    stream.codec_context.thread_count = 1
    try:
        if wanted:
            _write_frames(container, stream, *wanted)
        else:
            _print_length(container, stream)
    except MemoryError:
        sys.exit("needs more memory than its decoder may have; save its sound as FLAC or WAV")
    except (av.FFmpegError, ValueError) as error:
        sys.exit(f"is damaged or cut off: {getattr(error, 'strerror', error)}")


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
