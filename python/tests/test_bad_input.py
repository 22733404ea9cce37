"""Bad arguments raise a kvferry.Error that names the cause, and change nothing."""

import itertools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import kvferry
from harness import cache, same_bytes

PLANE = np.zeros((8, 4, 16, 8), np.float16)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ((PLANE[:4], PLANE[4:]), "another shape or type"),
        ((PLANE.astype("f4"), PLANE.astype("f4")), "another shape or type"),
        ((PLANE[0], PLANE[1]), r"\[blocks, heads, tokens, dim\]"),
        ((PLANE[::-1], PLANE.copy()), "negative"),
        ((PLANE.astype(object), PLANE), "object"),
        ((PLANE.astype(">f2"), PLANE), "byte order"),
        ((PLANE[:0], PLANE[:0]), "empty"),
        ((np.broadcast_to(PLANE[0], PLANE.shape), PLANE), "overlaps itself"),
        ((PLANE, PLANE), "overlaps"),
        (([1, 2], None), "neither a NumPy array"),
        (PLANE, "tuple of planes"),
        (None, "tuple of planes"),
        ((), "0 planes"),
    ],
)
def test_a_bad_layer_is_named(clients, layer, cause):
    with pytest.raises(kvferry.InvalidLayoutError, match=f"layer 1.*{cause}"):
        clients[0].register([cache(1)[0], layer])


def test_a_read_only_layer_can_offer_but_is_named_by_a_pull(clients, pair):
    layers = list(cache(3))
    layers[1].flags.writeable = False
    pool = clients[1].register(layers)
    offer = pool.offer([0], 16)
    with pytest.raises(kvferry.RequestError, match="layer 1"):
        pool.pull([offer.ticket], [1])
    pair.decode.pull([offer.ticket], [0]).wait()
    assert same_bytes(pair.target[1, :, 0], layers[1][:, 0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"blocks": [-1]}, "entry 0 of block table 0 is -1"),
        ({"blocks": [0.5]}, "float"),
        ({"blocks": [8]}, "out of range"),
        ({"blocks": [10**5000]}, "entry 0"),
        ({"blocks": {1, 2}}, "token order"),
        ({"blocks": 3}, "type int"),
        ({"blocks": itertools.repeat(0)}, "limit"),
        ({"tickets": "nonsense"}, "malformed"),
        ({"tickets": "\ud800"}, "malformed"),
        ({"tickets": []}, "between 1 and"),
        ({"tickets": None}, "must be a str"),
        ({"tickets": itertools.repeat("x")}, "malformed"),
        ({"tokens": -1}, "tokens is -1"),
        ({"tokens": 10**5000}, "tokens is an integer"),
        ({"skip_tokens": "4"}, "skip_tokens is '4'"),
        ({"fingerprint": 7}, "fingerprint has type int"),
        ({"fingerprint": bytes(2000)}, "fingerprint"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": -1}, "timeout is -1"),
        ({"priority": 128}, "priority is 128"),
        ({"stream": "default"}, "stream is 'default'"),
    ],
)
def test_a_bad_pull_is_refused_and_the_offer_stays_good(pair, arguments, cause):
    offer = pair.prefill.offer([0], 16)
    good = {"tickets": [offer.ticket], "blocks": [1]}
    with pytest.raises(kvferry.RequestError, match=cause):
        pair.decode.pull(**good | arguments).wait()
    assert same_bytes(pair.target, cache(2))
    assert pair.decode.pull(**good).wait().tokens == 16


def test_another_fingerprint_writes_nothing(pair):
    offer = pair.prefill.offer([0], 16, fingerprint="one prompt")
    with pytest.raises(kvferry.FingerprintMismatchError):
        pair.decode.pull([offer.ticket], [1], fingerprint="another").wait()
    assert same_bytes(pair.target, cache(2))


def test_an_absent_agent_is_named(tmp_path):
    with pytest.raises(kvferry.AgentUnavailableError, match=r"none\.sock"):
        kvferry.Client(tmp_path / "none.sock")


def test_every_kind_of_the_library_has_an_exception_with_its_remedy():
    source = Path(__file__).parents[2].joinpath("src/core/error.rs").read_text()
    kinds = dict(re.findall(r'= \d+, "(\w+)", (\w+);', source))
    classes = [getattr(kvferry, name) for name in kvferry.__all__ if name.endswith("Error")]
    found = {cls.kind: cls.remedy for cls in classes if cls.kind != "other"}
    assert kinds.pop("other") == "Recompute"
    assert {kind: remedy.title().replace("_", "") for kind, remedy in found.items()} == kinds
    for cls in classes:
        assert repr(pickle.loads(pickle.dumps(cls("why")))) == repr(cls("why"))
