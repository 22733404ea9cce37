"""Plays vLLM's part for the connector's `Scheduler` and `Worker`."""

import pickle
from types import SimpleNamespace

from harness import eventually
from kvferry.vllm.layout import Layout
from kvferry.vllm.marks import Marks
from kvferry.vllm.messages import Rank
from kvferry.vllm.scheduler import Engine, Scheduler
from kvferry.vllm.usage import Batch
from kvferry.vllm.worker import Results, Worker

BLOCKS = 12


def request(name, params=None, tokens=range(41), **fields):
    plain = dict.fromkeys(["prompt_embeds", "prompt_is_token_ids", "lora_request", "cache_salt"])
    return SimpleNamespace(
        request_id=name,
        kv_transfer_params=params,
        prompt_token_ids=list(tokens),
        num_prompt_tokens=len(tokens),
        num_computed_tokens=len(tokens),
        **plain | {"mm_features": []} | fields,
    )


class Server:
    """A scheduler and its workers. `stages` holds each pipeline stage's caches for each rank."""

    def __init__(self, client, stages, settings, record=lambda: None, alone=True, **engine):
        self.workers, ranks, first = [], {}, 0
        total = sum(len(stage[0]) for stage in stages)
        for pp_rank, stage in enumerate(stages):
            for tp_rank, caches in enumerate(stage):
                layout = Layout(caches, BLOCKS)
                planes = [cache.planes for cache in layout.caches]
                place = (tp_rank, len(stage), first, total)
                pool = client.register(planes, None, *place, layout.groups())
                self.workers.append(Worker(client, pool, layout, settings, Marks(record), alone))
                scales = {cache.name: [] for cache in layout.caches}
                ranks[pp_rank, tp_rank] = Rank(pool.address, scales)
            first += len(stage[0])
        engine["tables"] = list(dict.fromkeys(cache.table for cache in stages[0][0]))
        self.scheduler = Scheduler(client, settings, Engine({"weights": "m"}, **engine), ranks)
        self.reports = Results([], [], [])

    def step(self, *requests, **batch):
        step = pickle.loads(pickle.dumps(self.scheduler.take_step(Batch(requests, **batch))))
        for worker in self.workers:
            worker.start(step)
            for name, requests in vars(worker.results()).items():
                getattr(self.reports, name).extend(requests)

    def until(self, report, name):
        """Steps until every worker has reported the request."""
        reports = getattr(self.reports, report)
        eventually(lambda: self.step() or reports.count(name) == len(self.workers))

    def prefill(self, name="p", blocks=([3, 1, 2],), step=True, **fields):
        prompt = request(name, {"do_remote_decode": True}, **fields)
        self.scheduler.add(prompt)
        held, params = self.scheduler.finished(prompt, blocks, blocks, complete=True)
        assert held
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
        self.until("loaded", prompt.request_id)
        return prompt.request_id not in self.reports.failed
