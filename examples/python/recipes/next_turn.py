"""Decode hands its answer's KV back, so that prefill computes only the user's next message."""

from cluster import WHOLE, fingerprint, workers

with workers(WHOLE, WHOLE) as (prefill, decode):
    prompt, answer, message = list(range(50)), list(range(100, 130)), [7, 8, 9]
    prefill.compute(prompt)
    decode.compute(prompt + answer)

    history = prompt + answer
    digest = fingerprint(history)
    # Decode keeps the finished conversation on offer, and revokes that if it needs the blocks.
    offer = decode.pool.offer(decode.blocks, len(history), digest, lease=120)
    # Prefill still has the first prompt, and so pulls only the answer.
    pull = prefill.pool.pull(
        offer.ticket, prefill.blocks, fingerprint=digest, skip_tokens=len(prompt)
    )
    prefill.compute(history + message, start=pull.wait().tokens)

    assert prefill.holds(history + message)
    print(f"prefill has computed {len(message)} tokens, and the offer was {offer.wait()}")
