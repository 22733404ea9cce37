"""Plays vLLM's part for the connector's `Scheduler` and `Worker`."""

import pickle
from types import SimpleNamespace

from harness import eventually
from kvferry.vllm.engine import Engine
from kvferry.vllm.layout import Layout
from kvferry.vllm.marks import Marks
from kvferry.vllm.messages import Rank
from kvferry.vllm.scheduler import Scheduler
from kvferry.vllm.tally import merge
from kvferry.vllm.usage import Batch
from kvferry.vllm.worker import Worker

BLOCKS = 12


def request(name, params=None, tokens=range(41), **fields):
    absent = "prompt_embeds prompt_is_token_ids lora_request cache_salt"
    plain = dict.fromkeys(f"{absent} trace_headers sampling_params resumable".split())
    counts = dict.fromkeys(["num_tokens", "num_prompt_tokens", "num_computed_tokens"], len(tokens))
    return SimpleNamespace(
        request_id=name,
        kv_transfer_params=params,
        prompt_token_ids=list(tokens),
        all_token_ids=list(tokens),
        **plain | counts | {"mm_features": [], "num_in_flight_tokens": 0} | fields,
    )


class BlockPool:
    """Counts only the connector's references, since a test names its requests' blocks itself."""

    def __init__(self, count):
        self.blocks = [
            SimpleNamespace(block_id=n, ref_cnt=0, block_hash=None) for n in range(count)
        ]
        self._watchers = {}

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            assert block.ref_cnt > 0
            block.ref_cnt -= 1

    def unpin_blocks(self, blocks, on_reuse):
        self.free_blocks(blocks)
        self._watchers.update((block.block_id, on_reuse) for block in blocks)

    def give_out(self, number):
        assert self.blocks[number].ref_cnt == 0
        self._watchers.pop(number, lambda _: None)(self.blocks[number])


class Server:
    """A scheduler and its workers. `stages` holds each pipeline stage's caches for each rank."""

    def __init__(
        self, client, stages, settings, record=lambda: None, alone=True, place=None, **engine
    ):
        self.workers, self.pools, ranks, first = [], [], {}, 0
        total = sum(len(stage[0]) for stage in stages)
        for pp_rank, stage in enumerate(stages):
            for tp_rank, caches in enumerate(stage):
                layout = Layout(caches, BLOCKS)
                pool = client.register(
                    [cache.planes for cache in layout.caches],
                    first_layer=first,
                    total_layers=total,
                    groups=layout.groups(),
                    **(place(tp_rank) if place else {"tp_rank": tp_rank, "tp_size": len(stage)}),
                )
                self.pools.append(pool)
                self.workers.append(Worker(client, pool, layout, settings, Marks(record), alone))
                scales = {cache.name: [] for cache in layout.caches}
                ranks[pp_rank, tp_rank] = Rank.of(layout, pool.address, total, scales)
            first += len(stage[0])
        engine["tables"] = list(dict.fromkeys(cache.table for cache in stages[0][0]))
        engine = Engine({"weights": "m"}, workers=len(self.workers), **engine)
        self.block_pool, self.tables, self.restarted = BlockPool(BLOCKS), {}, []
        self.scheduler = Scheduler(client, settings, engine, ranks, self)
        self.loads, self.stats = [], {}

    def blocks_of(self, name):
        return self.tables[name]

    def restart(self, prompt):
        self.restarted.append(prompt.request_id)

    def begin(self, *requests, tokens=1, **batch):
        """A step, up to its forward pass."""
        step = self.scheduler.take_step(Batch(dict.fromkeys(requests, tokens), **batch))
        for worker in self.workers:
            worker.start(pickle.loads(pickle.dumps(step)))

    def poll(self):
        for worker in self.workers:
            self.loads += (report := worker.report()).loads
            self.scheduler.hear(report)
        merge(self.stats, self.scheduler.take_stats())

    def step(self, *requests, **batch):
        self.begin(*requests, **batch)
        for worker in self.workers:
            worker.sender.forward_done()
        self.poll()

    def until(self, condition):
        return eventually(lambda: self.step() or condition())

    def held(self):
        return [block.block_id for block in self.block_pool.blocks if block.ref_cnt]

    def until_free(self):
        self.until(lambda: not self.held())

    def ended(self, name):
        parts = [load for load in self.loads if load.request_id == name]
        return parts if len(parts) == len(self.workers) else None

    def outcome(self, name):
        """Steps until the load has ended in every worker: "ok", or the kind of its failure."""
        parts = self.until(lambda: self.ended(name))
        return next((part.failure for part in parts if part.failure), "ok")

    def finish(self, prompt, blocks=([3, 1, 2],), complete=True):
        return self.scheduler.finished(prompt, blocks, blocks, complete)

    def prefill(self, name="p", blocks=([3, 1, 2],), step=True, **fields):
        prompt = request(name, {"do_remote_decode": True}, **fields)
        self.scheduler.add(prompt)
        params = self.finish(prompt, blocks)
        if step:
            self.step()
        return params

    def admit(self, prompt, blocks=([4, 5, 6],), local=0):
        self.scheduler.add(prompt)
        tokens = self.scheduler.tokens_to_load(prompt.request_id, local)
        if tokens:
            self.scheduler.load(prompt.request_id, blocks, tokens)
        else:
            self.scheduler.running(prompt.request_id)
        return tokens

    def load(self, prompt, *where):
        assert self.admit(prompt, *where)
        return self.outcome(prompt.request_id) == "ok"
