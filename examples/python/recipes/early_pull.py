"""The router posts a request to both servers at once, and decode pulls before prefill offers."""

import secrets

from cluster import WHOLE, fingerprint, workers

import kvferry

with workers(WHOLE, WHOLE) as (prefill, decode):
    secret, request_id, prompt = secrets.token_bytes(32), "chatcmpl-17", list(range(50))
    decode.compute(prompt[:32])

    key, digest = kvferry.derive_key(secret, request_id), fingerprint(prompt)
    # Decode has 32 tokens in its prefix cache, and asks for the rest.
    ticket = kvferry.ticket(prefill.pool.address, key)
    pull = decode.pool.pull(
        ticket, decode.blocks, fingerprint=digest, skip_tokens=32, offer_wait=60
    )
    # Prefill hears of that, and offers only what is needed.
    skipped = min(waiting.skip_tokens for waiting in prefill.pool.wait_for_pull(key, timeout=60))
    offer = prefill.pool.offer(
        prefill.blocks, len(prompt), digest, key=key, first_token=skipped, ready=False
    )
    prefill.compute(prompt)
    offer.advance(attachment=b"the first token")
    stats = pull.wait()

    assert decode.holds(prompt)
    print(f"decode has the prompt and {stats.attachment.decode()}; the offer was {offer.wait()}")
