"""Parallel layouts and kinds of cache, in real servers with tiny models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_models import tiny
from sglang_servers import OVERLAP, Deployment, assert_same, prompt, single_server_answers

PROMPTS = [prompt(length, seed) for seed, length in enumerate([1, 17, 47, 49, 130, 500])]
CHUNKS = "--chunked-prefill-size 64"
CASES = {
    "tp2-to-tp1": ("llama", f"--tp 2 {CHUNKS}", "--page-size 16"),
    "pp2-to-tp2": ("llama", f"--pp-size 2 {CHUNKS}", "--tp 2"),
    "dp2-to-pp2": ("llama", "--dp 2", "--pp-size 2"),
    "dp-attention": ("mla", "--tp 2 --attn-dp-size 2 --load-balance-method round_robin", ""),
    "overlap": ("llama", f"{OVERLAP} --optimistic-prefill-attempts 1 {CHUNKS}", OVERLAP),
    "mla": ("mla", f"--tp 2 {CHUNKS}", "--page-size 16"),
    "window": ("window", f"--page-size 16 {CHUNKS}", ""),
    "recurrent": ("recurrent", CHUNKS, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_answers_are_a_single_servers(case):
    model, prefill, decode = CASES[case]
    right = single_server_answers(model, tiny(model), PROMPTS)
    with Deployment(case, tiny(model), prefill, decode) as pair:
        assert_same([pair.router.generate(tokens) for tokens in PROMPTS], right)
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            assert_same(list(threads.map(pair.router.generate, PROMPTS)), right)

            room = pair.room()
            first = threads.submit(pair.prefill.attempt, prompt(9, 1), timeout=40, **room)
            assert (
                "fingerprint_mismatch" in pair.decode.attempt(prompt(9, 2), timeout=40, **room)[1]
            )
            assert first.result()[0] == 500
        pair.wait_until_idle()
        assert_same([pair.router.generate(PROMPTS[4])], [right[4]])
