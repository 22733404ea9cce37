"""A request moves to another decoder, and stops only for the tokens made during the move."""

from cluster import WHOLE, fingerprint, workers

with workers(WHOLE, WHOLE) as (old, new):
    tokens = list(range(100))
    old.compute(tokens)

    # The bulk moves while the old decoder goes on.
    bulk, digest = len(tokens), fingerprint(tokens)
    first = old.pool.offer(old.blocks, bulk, digest)
    pull = new.pool.pull(first.ticket, new.blocks, fingerprint=digest)
    tokens += [500, 501, 502]
    old.compute(tokens, start=bulk)
    pull.wait()
    # Then it stops, and hands over the rest with whatever else the request needs.
    digest = fingerprint(tokens)
    rest = old.pool.offer(old.blocks, len(tokens), digest, first_token=bulk, attachment=b"seed 42")
    stats = new.pool.pull(rest.ticket, new.blocks, fingerprint=digest, skip_tokens=bulk).wait()

    assert new.holds(tokens)
    assert stats.attachment == b"seed 42"
    print(f"the request stopped for {stats.bytes} bytes, and the offer was {rest.wait()}")
