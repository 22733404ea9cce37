"""A prefill worker and a decode worker for a transformers model, with a pipe as their router.

    python workers.py prefill --socket P.sock < prompts.txt |
        python workers.py decode --socket D.sock

Prefill takes a prompt on each line. Decode prints each answer as a line of JSON.
"""

import argparse
import hashlib
import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvferry

CAPACITY = 4096
PAGE = 16


class Worker:
    def __init__(self, args: argparse.Namespace, block_size: int) -> None:
        self.name = args.model
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
        config = self.model.config
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        plane = (CAPACITY // block_size, config.num_key_value_heads, block_size, dim)
        shape = (config.num_hidden_layers, 2, *plane)
        self.cache = torch.zeros(shape, dtype=self.model.dtype, device=args.device)
        self.pool = kvferry.Client(args.socket).register([(k, v) for k, v in self.cache])

    def fingerprint(self, tokens: list[int]) -> bytes:
        return hashlib.sha256(json.dumps([self.name, tokens]).encode()).digest()

    def forward(self, tokens: list[int], past: Any = None) -> Any:
        batch = torch.tensor([tokens], device=self.model.device)
        return self.model(batch, past_key_values=past, use_cache=True, logits_to_keep=1)


def prefill(args: argparse.Namespace) -> None:
    """Keeps its cache in pages."""
    worker = Worker(args, PAGE)
    for prompt in filter(None, map(str.strip, sys.stdin)):
        chat = [{"role": "user", "content": prompt}]
        text = worker.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        tokens = worker.tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) > CAPACITY:
            print(
                f"skipping a prompt of {len(tokens)} tokens: the limit is {CAPACITY}",
                file=sys.stderr,
            )
            continue
        # Decode computes the last token itself, for its logits.
        held = len(tokens) - 1
        blocks = range(-(-held // PAGE))
        layers = worker.forward(tokens[:held]).past_key_values.layers
        computed = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
        for block, page in zip(blocks, computed.split(PAGE, dim=-2), strict=True):
            worker.cache[:, :, block, :, : page.shape[-2]] = page

        # The lease allows for a decode worker that is still loading its model.
        with worker.pool.offer(blocks, held, worker.fingerprint(tokens), lease=300) as offer:
            print(json.dumps({"tokens": tokens, "tickets": [offer.ticket]}), flush=True)
            offer.wait()


def decode(args: argparse.Namespace) -> None:
    """Keeps its cache in one long block, which is the layout that transformers wants."""
    worker = Worker(args, CAPACITY)
    for request in map(json.loads, sys.stdin):
        tokens, past = request["tokens"], DynamicCache()
        try:
            pull = worker.pool.pull(request["tickets"], [0], fingerprint=worker.fingerprint(tokens))
            pulled = pull.wait().tokens
            for layer, (k, v) in enumerate(worker.cache[..., :pulled, :]):
                past.update(k, v, layer)
        except (kvferry.RecomputeError, kvferry.RetryableError) as error:
            print(f"computing the prompt here: {error}", file=sys.stderr)
            pulled = 0

        answer: list[int] = []
        while len(answer) < args.max_tokens and worker.tokenizer.eos_token_id not in answer:
            logits = worker.forward(answer[-1:] or tokens[pulled:], past).logits
            answer.append(int(logits[0, -1].argmax()))
        text = worker.tokenizer.decode(answer, skip_special_tokens=True)
        print(json.dumps({"text": text, "pulled_tokens": pulled}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("role", choices=["prefill", "decode"])
    parser.add_argument("--socket", help="the agent's socket")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()
    with torch.no_grad():
        (prefill if args.role == "prefill" else decode)(args)


if __name__ == "__main__":
    main()
