"""What the `stream` argument takes."""

import threading
from types import SimpleNamespace

import pytest

import kvferry
from kvferry._streams import Handles, stream_or_event
from lookalikes import EVENTS, STREAMS, instance


@pytest.mark.parametrize("library", STREAMS)
@pytest.mark.parametrize("handle", [0, 0x7F00_0000_1000])
def test_a_stream_is_known_as_one(library, handle):
    assert stream_or_event(STREAMS[library](handle)) == Handles(stream=handle)


@pytest.mark.parametrize("library", EVENTS)
def test_an_event_is_never_taken_for_a_stream(library):
    assert stream_or_event(EVENTS[library](0x1000)) == Handles(event=0x1000)


@pytest.mark.parametrize(
    "value",
    [
        1.0,
        threading.Event(),
        instance("MemoryPointer", ptr=0x1000),
        instance("Event", event_id=0x1000, device=SimpleNamespace(type="xpu")),
        instance("Event", handle="name"),
        instance("Stream"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_with_the_remedy(pair, value):
    offer = pair.prefill.offer([0], 16, ready=False)
    for call in (
        lambda: pair.prefill.offer([0], 16, stream=value),
        lambda: offer.advance(stream=value),
        lambda: pair.decode.pull([offer.ticket], [0], stream=value),
    ):
        with pytest.raises(kvferry.InvalidArgumentError, match="give a CUDA stream or event"):
            call()
