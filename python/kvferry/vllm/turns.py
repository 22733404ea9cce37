"""A conversation's next turn: decode offers what it has computed, and prefill loads it.

Routers carry NixlConnector's fields from decode's answer to the next request for prefill. That
request need not repeat the history token for token, so `remote_block_ids` holds a hash of each of
the history's prefixes, and prefill loads the longest one that its prompt shares. The offer's
fingerprint covers these hashes, so that nobody can change them on the way.
"""

import secrets
from typing import Any

from .._serving import hashing
from . import fingerprint
from .engine import Engine, needs_every_logit
from .fingerprint import CHECKPOINT_TOKENS, Model
from .holds import Holds
from .layout import BlockIds
from .loading import Loading
from .messages import Label, Send, Source
from .params import Peer
from .settings import Settings

_KEY_DIGITS = 32


class Turns:
    """A load may stop short of an offer's end at a multiple of `grain`, unless that is 0."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        model: Model,
        peer: Peer,
        grain: int,
        holds: Holds,
        loading: Loading,
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._model = model
        self._peer = peer
        self._grain = grain if all(table.keeps_all for table in engine.tables) else 0
        self._holds = holds
        self._loading = loading

    def offer(self, request: Any, blocks: BlockIds, mark: int) -> dict[str, Any] | None:
        """The params for the response of a request that decode has finished."""
        tokens = self._settled_tokens(request)
        if tokens <= 0 or request.prompt_embeds is not None:
            return None
        key = secrets.token_hex(_KEY_DIGITS // 2)
        hashes = list(fingerprint.checkpoints(request, tokens, key, self._engine.hashes_media))
        digest = self._fingerprint(self._model.draft, tokens, hashes)
        lease = self._settings.decoder_kv_blocks_ttl
        send = Send(key.encode(), tokens, digest, Label.of(request), lease, blocks, mark)
        if not self._holds.keep(send):
            return None
        roles = {"do_remote_prefill": False, "do_remote_decode": True}
        history = {"remote_block_ids": [hashes], "remote_num_tokens": tokens}
        return {**roles, **self._peer.identity(), "remote_request_id": key, **history}

    def claim(self, request: Any, given: dict[str, Any]) -> None:
        """Has prefill load the history that the params name, as far as it is the request's."""
        peer, key = Peer.read(given), given.get("remote_request_id")
        tokens, tables = given.get("remote_num_tokens"), given.get("remote_block_ids")
        if not (peer and isinstance(key, str) and key.isascii() and len(key) == _KEY_DIGITS):
            return
        hashes = tables[0] if isinstance(tables, list) and tables else None
        if not (isinstance(tokens, int) and isinstance(hashes, list)):
            return
        if len(hashes) != -(-tokens // CHECKPOINT_TOKENS) or any(
            type(n) is not int for n in hashes
        ):
            return
        digest = self._fingerprint(peer.draft, tokens, hashes)
        source = Source(peer.tickets(key.encode()), digest, Label.of(request), optional=True)
        shared = self._shared_tokens(request, key, tokens, hashes)
        fewest = max(self._settings.kv_recompute_threshold, 1)
        self._loading.claim(request, source, peer, shared, fewest)

    def _settled_tokens(self, request: Any) -> int:
        """How many tokens the cache holds that no step in flight will change."""
        computed: int = request.num_computed_tokens
        if any(table.state for table in self._engine.tables):
            # A state is that after all computed tokens, which must all be known and accepted.
            return computed if not self._engine.draft and computed <= request.num_tokens else 0
        tokens: int = min(computed - request.num_in_flight_tokens, request.num_tokens - 1)
        return tokens // self._engine.align * self._engine.align

    def _shared_tokens(self, request: Any, key: str, tokens: int, hashes: list[int]) -> int:
        if request.prompt_embeds is not None or needs_every_logit(request):
            return 0
        # Prefill must be left a token to compute.
        most = min(tokens, request.num_prompt_tokens - 1)
        own = fingerprint.checkpoints(request, most, key, self._engine.hashes_media)
        shared = 0
        for ours, theirs in zip(own, hashes, strict=False):
            if ours != theirs:
                break
            shared = min(shared + CHECKPOINT_TOKENS, most)
        if shared == tokens:
            return shared
        return self._grain and shared // self._grain * self._grain

    def _fingerprint(self, draft: str, tokens: int, hashes: list[int]) -> bytes:
        return hashing.of_prompt(self._model.offered_by(draft), ["turn", tokens, hashes])
