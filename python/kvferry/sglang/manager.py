"""A rank's share of the backend: its pool, and its part in the rendezvous."""

import json
import logging
import secrets
import time
import urllib.request
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import kvferry

from .._serving import hashing
from .._serving.secret import SECRET_BYTES, SecretKeeper
from . import directory, peers
from .declines import Declines
from .layout import Layout
from .rest import Rest
from .worker import Worker

log = logging.getLogger("kvferry.sglang")

# Seconds for which a starting rank waits for its agent, and for its server's bootstrap port.
_AGENT_WAIT = 10.0
_DIRECTORY_WAIT = 60.0
_THREADS = 16


class Manager:
    # SGLang reads these. A pull that has ended never writes again, so no release is deferred.
    enable_deferred_decode_kv_release = False
    supports_deferred_decode_kv_release = False
    supports_host_destination = False
    supports_role_switch = False
    deferred_bootstrap = None
    kv_args: Any = None

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.layout = Layout(worker.pieces, worker.page_size)
        self.client = kvferry.Client(worker.socket, wait=_AGENT_WAIT)
        stages = dict(worker.gather((worker.pp_rank, self.layout.labels)))
        labels = [label for _, stage in sorted(stages.items()) for label in stage]
        tp = worker.tp_rank, worker.tp_size
        self.pool = self.layout.register(self.client, worker.device, tp, labels)
        self.layers = len(labels)
        # Only one of the servers may have a draft model, which decides no token.
        facts = {**worker.model, "cache layers": [label for label in labels if not label[0]]}
        self.facts = {name: hashing.digest(fact).hex() for name, fact in sorted(facts.items())}
        self.model = hashing.digest(self.facts)
        self.rest = Rest()
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-sglang")

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.client.close()


class PrefillManager(Manager):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        own = SimpleNamespace(
            dp_rank=worker.dp_rank,
            pool=self.pool.address,
            secret=secrets.token_bytes(SECRET_BYTES),
            token=directory.token(),
            port=worker.directory[1],
        )
        ranks = worker.gather(own)
        # The first rank is on the bootstrap port's node, and speaks for the others.
        self.secret, self._token = ranks[0].secret, ranks[0].token
        self._directory = worker.directory[0], ranks[0].port
        self._keeper = None
        if ranks[0].pool == own.pool:
            pools: dict[int, list[str]] = {}
            for rank in ranks:
                pools.setdefault(rank.dp_rank, []).append(rank.pool)
            terms = peers.Terms(
                self.facts,
                self.layers,
                worker.lease,
                worker.dp_size,
                worker.follows_room,
                worker.http_port,
            )
            self._keeper = SecretKeeper(self.client, self.secret, peers.note(terms, pools))
        self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        deadline = time.monotonic() + _DIRECTORY_WAIT
        while self._keeper is not None:
            try:
                return self._tell(keeper=self._keeper.address)
            except kvferry.PeerUnavailableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)

    def announce(self, room: int) -> "Future[None]":
        """Lets decode find out that this data-parallel rank has the room."""
        return self._threads.submit(self._tell, room=room)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()
        super().close()

    def _tell(self, **news: object) -> None:
        directory.ask(self._directory, token=self._token, dp_rank=self.worker.dp_rank, **news)


class _EveryServer:
    """Stands for SGLang's table of prefill servers, and calls each a known server of one rank.

    SGLang would otherwise look servers and rooms up itself, with its scheduler waiting.
    """

    def get(self, _address: str) -> object:
        return SimpleNamespace(dp_size=1, follow_bootstrap_room=True)


class DecodeManager(Manager):
    prefill_info_table = _EveryServer()

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.peers = peers.Peers(self.client)
        self.rooms: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self.declines = Declines()

    def close(self) -> None:
        self.declines.close()
        super().close()

    def submit_prefill_recompute(self, kv_receiver: Any, payload: dict[str, Any]) -> None:
        """Asks prefill for a retracted request's cache. Prefill's answer is for all ranks."""
        if self.worker.leads:
            kv_receiver.recompute(payload)

    def post(self, host: str, port: int, payload: dict[str, Any]) -> "Future[None]":
        def send() -> None:
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/generate"
            body, headers = json.dumps(payload).encode(), {"Content-Type": "application/json"}
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                request = urllib.request.Request(url, body, headers)
                opener.open(request, timeout=self.worker.waiting_timeout).close()
            except OSError as error:
                raise kvferry.PeerUnavailableError(
                    f"prefill did not compute the retracted request again: {error}"
                ) from error

        return self._threads.submit(send)
