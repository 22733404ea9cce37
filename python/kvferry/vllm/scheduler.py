"""The scheduler's half of the connector: it decides what is offered and what is loaded.

Requests are vLLM's. Their `kv_transfer_params` come from API clients, and may hold anything.
"""

import contextlib
import logging
import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._arguments import MAX_TICKETS
from .._client import Client
from .._keys import ticket
from ..errors import Error
from . import fingerprint
from .layout import Table
from .messages import BlockIds, Load, Rank, Send, Step
from .settings import Settings
from .usage import Batch, Usage

logger = logging.getLogger("vllm.kvferry")

TICKETS = "kvferry_tickets"
_TICKET_LENGTH = 512
# Connectors' params nest a few levels, and pickle fails at some hundreds.
_PARAMS_DEPTH = 32
# A prompt's samples arrive together, so few others can come between them.
_REMEMBERED_CLAIMS = 4096
# vLLM names the samples of request X "0_X", "1_X" and so on.
_SAMPLE_PREFIX = re.compile(r"^\d+_")


@dataclass(frozen=True)
class Engine:
    """What the scheduler must know of its server."""

    model: Mapping[str, Any]
    """All that decides the KV cache, other than the request and the scales."""
    tables: Sequence[Table] = ()
    """The cache groups that move."""
    drafts: bool = False
    """Whether it decodes speculatively."""
    pipelined: bool = False
    offers: bool = True
    loads: bool = True
    last_tokens: int = 1
    """Decode computes this many of a prompt's last tokens itself, to have logits to sample."""
    shorten: Callable[[Any, int], bool] | None = None
    """Cuts a request to a length, if it can. For caches that forget as they go on, such as
    sliding windows and recurrent states, prefill must stop just where decode starts."""


class _Prompt(NamedTuple):
    tokens: int
    fingerprint: bytes


@dataclass(eq=False)
class _Claim:
    """One prompt's tickets at decode.

    They can be pulled once. Of several samples, the first to get blocks loads them, and the others
    wait and then find them in the prefix cache.
    """

    key: bytes
    tickets: tuple[str, ...]
    prompt: _Prompt
    requests: set[str] = field(default_factory=set)
    loader: str | None = None


class Scheduler:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        engine: Engine,
        ranks: Mapping[tuple[int, int], Rank],
    ) -> None:
        self._client = client
        self._lease = settings.lease
        self._engine = engine
        self._addresses = [rank.address for rank in ranks.values()]
        self.model = fingerprint.of_model(engine.model, ranks)
        self._step = Step()
        self._usage = Usage(engine.tables, engine.drafts, engine.pipelined)

        self._prefilling: dict[str, _Prompt] = {}
        # By parent request and prompt, while the offers last; and the same keys by request.
        self._offered: dict[tuple[str, _Prompt], list[str]] = {}
        self._offered_by: dict[str, tuple[str, _Prompt]] = {}

        self._claims: dict[bytes, _Claim] = {}
        self._claim_of: dict[str, _Claim] = {}
        self._spent: OrderedDict[bytes, None] = OrderedDict()

        # One engine step can outlast a lease, so renewals do not wait for steps.
        self._closed = threading.Event()
        threading.Thread(target=self._keep_leases, name="kvferry-leases", daemon=True).start()

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            # vLLM's scheduler goes on to read it as a dict.
            request.kv_transfer_params = None
            return
        # vLLM pickles this same dict for its workers, and a failure there ends the engine.
        for name in [name for name, value in params.items() if _too_deep(value)]:
            del params[name]
        if params.get("do_remote_prefill"):
            if self._engine.loads:
                self._claim(request, _tickets(params.get(TICKETS)))
        elif params.get("do_remote_decode") and self._engine.offers:
            prompt, shorten = self._prompt(request), self._engine.shorten
            if prompt.tokens > 0 and (shorten is None or shorten(request, prompt.tokens)):
                self._prefilling[request.request_id] = prompt

    def tokens_to_load(self, request_id: str, local_tokens: int) -> int | None:
        """None means "ask again later". It changes nothing."""
        claim = self._claim_of.get(request_id)
        if claim is None or claim.loader == request_id:
            return 0
        return None if claim.loader else max(claim.prompt.tokens - local_tokens, 0)

    def load(self, request_id: str, blocks: BlockIds, to_load: int) -> Load:
        """The request has blocks for what `tokens_to_load` answered."""
        claim = self._claim_of[request_id]
        claim.loader = request_id
        tokens, digest = claim.prompt
        self._step.loads[request_id] = Load(claim.tickets, blocks, tokens, tokens - to_load, digest)
        return self._step.loads[request_id]

    def running(self, request_id: str) -> None:
        """The request starts to run, after a load or without one."""
        if claim := self._claim_of.get(request_id):
            self._settle(claim)

    def finished(
        self, request: Any, blocks: BlockIds, owned: BlockIds, complete: bool
    ) -> tuple[bool, Any]:
        """Whether to keep the blocks until they are sent, and the response's params.

        `blocks` hold the computed tokens. `owned` has the rest too, which a drafter may write.
        """
        request_id = request.request_id
        mark = self._usage.finish(request_id, owned)
        if claim := self._claim_of.pop(request_id, None):
            claim.requests.remove(request_id)
            if claim.loader == request_id:
                self._step.cancels.append(request_id)
            if claim.loader == request_id or not claim.requests:
                self._settle(claim)

        prompt = self._prefilling.pop(request_id, None)
        if prompt is None or not complete or request.num_computed_tokens < prompt.tokens:
            return False, None
        if self._engine.shorten and request.num_computed_tokens > prompt.tokens:
            return False, None
        # A response carries one set of params, so the samples of a prompt share one offer.
        family = _SAMPLE_PREFIX.sub("", request_id), prompt
        first = family not in self._offered
        if first:
            key = secrets.token_bytes(16)
            self._step.sends[request_id] = Send(key, blocks, *prompt)
            self._step.marks[request_id] = mark
            self._offered[family] = [ticket(address, key) for address in self._addresses]
            self._offered_by[request_id] = family
        tickets = list(self._offered[family])
        return first, {"do_remote_prefill": True, "do_remote_decode": False, TICKETS: tickets}

    def sent(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if family := self._offered_by.pop(request_id, None):
                del self._offered[family]

    def take_step(self, batch: Batch) -> Step:
        """The transfers that go to the workers with the step that vLLM has just scheduled."""
        step, self._step = self._step, Step()
        self._usage.begin(batch)
        step.number = self._usage.step
        for request_id, load in step.loads.items():
            step.marks[request_id] = self._usage.before_load(load)
        return step

    def close(self) -> None:
        self._closed.set()

    def _prompt(self, request: Any) -> _Prompt:
        tokens = request.num_prompt_tokens - self._engine.last_tokens
        return _Prompt(tokens, fingerprint.of_request(self.model, request))

    def _claim(self, request: Any, tickets: tuple[str, ...]) -> None:
        """Bad tickets make a claim too, whose load fails under vLLM's policy like any other."""
        if not tickets:
            logger.warning(
                "kvferry: request %r has do_remote_prefill but no list of %s; pass on the "
                "kv_transfer_params of a prefill server that uses KvferryConnector",
                request.request_id,
                TICKETS,
            )
        prompt = self._prompt(request)
        # Other requests than samples may repeat tickets, and are refused by the pull if too late.
        family = _SAMPLE_PREFIX.sub("", request.request_id)
        key = fingerprint.digest([family, tickets, prompt.fingerprint.hex()])
        if key in self._spent:
            return
        if key not in self._claims:
            self._claims[key] = _Claim(key, tickets, prompt)
            self._renew(tickets)
        self._claim_of[request.request_id] = self._claims[key]
        self._claims[key].requests.add(request.request_id)

    def _settle(self, claim: _Claim) -> None:
        """Leaves the claim's requests to the prefix cache, now and after any preemption."""
        if claim.loader is None:
            with contextlib.suppress(Error):
                self._client.decline(claim.tickets)
        for request_id in claim.requests:
            del self._claim_of[request_id]
        del self._claims[claim.key]
        self._spent[claim.key] = None
        if len(self._spent) > _REMEMBERED_CLAIMS:
            self._spent.popitem(last=False)

    def _keep_leases(self) -> None:
        while not self._closed.wait(self._lease / 4):
            for claim in self._claims.copy().values():
                self._renew(claim.tickets)

    def _renew(self, tickets: tuple[str, ...]) -> None:
        # Whatever is wrong, the load reports it.
        with contextlib.suppress(Error):
            self._client.renew(tickets, self._lease)


def _tickets(value: object) -> tuple[str, ...]:
    """Nothing, unless the value is of a type and size that tickets could have."""
    if not isinstance(value, list) or len(value) > MAX_TICKETS:
        return ()
    plausible = (isinstance(item, str) and len(item) <= _TICKET_LENGTH for item in value)
    return tuple(value) if all(plausible) else ()


def _too_deep(value: object, levels: int = _PARAMS_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_too_deep(item, levels - 1) for item in items)
