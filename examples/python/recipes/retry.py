"""A decoder dies with half of its ranks served, and the router tries a second one."""

from cluster import WHOLE, fingerprint, workers

with workers(WHOLE, (0, 2), (0, 2), (1, 2)) as (prefill, first, *second):
    prompt = list(range(50))
    prefill.compute(prompt)

    digest = fingerprint(prompt)
    offer = prefill.pool.offer(prefill.blocks, len(prompt), digest)
    # One of the first decoder's two ranks pulls, and then that decoder dies.
    first.pool.pull(offer.ticket, first.blocks, fingerprint=digest, reader="decode-1").wait()
    # The router gives the same ticket to another.
    for rank in second:
        rank.pool.pull(offer.ticket, rank.blocks, fingerprint=digest, reader="decode-2").wait()

    assert all(rank.holds(prompt) for rank in second)
    print(f"the second decoder has the prompt, and the offer was {offer.wait()}")
