"""Stands in for an engine. It answers `offer SEED` with a ticket, and `pull SEED TICKET` with the
transport, once it has found in its cache the bytes that SEED stands for."""

import ctypes
import random
import sys
import time

import kvferry

BLOCKS, TOKENS, DIM = 64, 16, 4096
cache = (ctypes.c_char * (BLOCKS * TOKENS * DIM))()
strides = [TOKENS * DIM, TOKENS * DIM, DIM, 1]
plane = kvferry.plane(ctypes.addressof(cache), [BLOCKS, 1, TOKENS, DIM], strides, "uint8")
client = kvferry.Client()
pool = client.register([(plane,)])
blocks = list(range(BLOCKS))

for line in sys.stdin:
    verb, seed, *tickets = line.split()
    expected = random.Random(seed).randbytes(len(cache))
    while not client.available():
        time.sleep(0.05)
    if verb == "offer":
        cache.raw = expected
        offer = pool.offer(blocks, tokens=BLOCKS * TOKENS, fingerprint=seed)
        print(offer.ticket, flush=True)
        print(offer.wait(), flush=True)
    else:
        stats = pool.pull(tickets, blocks, fingerprint=seed).wait()
        print(stats.transport if cache.raw == expected else "wrong bytes", flush=True)
