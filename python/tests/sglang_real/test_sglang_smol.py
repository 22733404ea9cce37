"""SmolLM2 through a router gives what a single server gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_servers import SMOL, Deployment, assert_same, prompt, single_server_answers

# Those of one seed share a prefix, and one is repeated, for the prefix caches.
PROMPTS = [prompt(length, seed, 40_000) for seed, length in enumerate([1, 2, 15, 16, 17, 129])]
PROMPTS += [prompt(length, 9, 40_000) for length in (64, 64, 300, 1000, 70)]
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
RADIX = "--disaggregation-decode-enable-radix-cache"


@pytest.fixture(scope="module")
def expected():
    return single_server_answers("smol", SMOL, PROMPTS)


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("1-to-16", "--page-size 1 --chunked-prefill-size 64", f"--page-size 16 {RADIX}"),
        ("16-to-1", "--page-size 16 --chunked-prefill-size 128", f"--page-size 1 {RADIX}"),
    ],
    ids=["1-to-16", "16-to-1"],
)
def test_answers_are_a_single_servers(expected, name, prefill, decode):
    deployment = Deployment(f"smol-{name}", SMOL, prefill, decode)
    deployment.fork = name != "1-to-16"
    with deployment:
        router, moved = deployment.router, []
        answers = []
        for tokens in PROMPTS:
            answers.append(router.generate(tokens))
            moved.append(deployment.prefill.metric("kv_transfer_total_mb_sum") * 2**20)
        assert_same(answers, expected)
        # Decode had the first 300 tokens of the longest prompt, or all their whole pages.
        assert round((moved[9] - moved[8]) / TOKEN_BYTES) == (712 if name == "1-to-16" else 700)
        assert deployment.prefill.metric("kv_transfer_latency_ms_count") == len(PROMPTS)

        deployment.wait_until_idle()
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            assert_same(list(threads.map(router.generate, PROMPTS)), expected)

        with ThreadPoolExecutor(2) as threads:
            room = deployment.room()
            refusals = threads.map(
                lambda server, tokens: server.attempt(tokens, **room),
                (deployment.prefill, deployment.decode),
                (prompt(17, 1), prompt(17, 2)),
            )
            (first, _), (second, text) = refusals
        assert (first, second) == (500, 500)
        assert "fingerprint_mismatch" in text
        deployment.wait_until_idle(3)
        assert_same([router.generate(PROMPTS[4])], [expected[4]])
