"""One prefill serves three decoders, as for parallel samples of one prompt."""

from cluster import WHOLE, fingerprint, workers

with workers(WHOLE, WHOLE, WHOLE, WHOLE) as (prefill, *decoders):
    prompt = list(range(50))
    prefill.compute(prompt)

    digest = fingerprint(prompt)
    offer = prefill.pool.offer(prefill.blocks, len(prompt), digest, readers=len(decoders))
    pulls = [
        decode.pool.pull(offer.ticket, decode.blocks, fingerprint=digest, reader=f"decode-{index}")
        for index, decode in enumerate(decoders)
    ]
    for pull in pulls:
        pull.wait()

    assert all(decode.holds(prompt) for decode in decoders)
    print(f"{len(decoders)} decoders have the prompt, and the offer was {offer.wait()}")
