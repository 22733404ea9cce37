"""The time from the end of prefill to decode's first step, beside Mooncake over TCP.

Both pairs of servers run at once, and take requests in turn. It fails if a target is missed.
"""

import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from sglang_models import tiny
from sglang_servers import Deployment, assert_same, prompt

TOKENS, WARM_UPS, ROUNDS = 1000, 2, 9
# Like Mooncake's, the first is not encrypted, so the targets are for that one.
TRANSPORTS = ("plain", "tls")


def target(page):
    """The most that kvferry may take, as a share of Mooncake's time."""
    return 0.5 if page == 1 else 1.0


def stamps(server, event):
    return [float(it) for it in re.findall(rf"stopwatch {event} (\S+)", server.log.read_text())]


def handover(pair, tokens):
    answer = pair.router.generate(tokens, 2)
    prefilled = stamps(pair.prefill, "prefilled")[-1]
    return answer, 1000 * (
        min(it for it in stamps(pair.decode, "step") if it > prefilled) - prefilled
    )


def compare(ours, theirs, seeds):
    times = []
    for seed in seeds:
        answers, both = zip(
            *(handover(it, prompt(TOKENS, seed)) for it in (ours, theirs)), strict=True
        )
        assert_same(answers[:1], answers[1:])
        times.append(both)
    return zip(*times[WARM_UPS:], strict=True)


def shown(times):
    return f"{statistics.median(times):7.1f} ({min(times):.0f} to {max(times):.0f})"


def measure(page):
    """Prints a line for each transport, and says whether the target is met."""
    options = f"--page-size {page} --disable-radix-cache"
    pairs = [
        Deployment(f"bench-{it}", tiny("smol-cache"), options, options, it, TRANSPORTS[0])
        for it in ("kvferry", "mooncake_tcp")
    ]
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        for pair in pairs:
            stack.push(pair)
        ours, theirs = threads.map(Deployment.__enter__, pairs)
        ratios = []
        for transport in TRANSPORTS:
            ours.use_transport(transport)
            own, other = compare(ours, theirs, range(WARM_UPS + ROUNDS))
            ratios.append(statistics.median(own) / statistics.median(other))
            print(f"{page:4}  {transport:9} {shown(own):24} {shown(other):24} {ratios[-1]:5.2f}")
    return ratios[0] <= target(page)


def main():
    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, "stopwatch-0.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Name: stopwatch\nVersion: 0\n")
        (info / "entry_points.txt").write_text(
            "[sglang.srt.plugins]\nstopwatch = sglang_stopwatch:register\n"
        )
        os.environ["PYTHONPATH"] += f":{folder}:{Path(__file__).parent}"
        print(f"Milliseconds for {TOKENS} tokens: the median of {ROUNDS}, and the range")
        print(f"page  transport {'kvferry':24} {'mooncake_tcp':24} ratio")
        missed = [page for page in map(int, sys.argv[1:] or (1, 16, 64)) if not measure(page)]
    if missed:
        sys.exit(f"The target was missed at pages of {missed} tokens.")


if __name__ == "__main__":
    main()
