"""A small router for one prefill server and one decode server. It knows nothing of kvferry.

It posts to prefill and then to decode, until an answer of prefill's says that it may post to both
at once. A request may name a `conversation_id`, under which the router keeps the params of decode's
answer for that conversation's next turn.
"""

import argparse
import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

IDENTITY = "remote_engine_id", "remote_host", "remote_port", "tp_size"
CONVERSATIONS = 1024


class Router:
    def __init__(self, prefill: str, decode: str) -> None:
        self.prefill_url, self.decode_url = prefill, decode
        self.identity: dict[str, Any] | None = None
        self.histories: dict[str, dict[str, Any]] = {}

    async def session(self, _: Any) -> AsyncIterator[None]:
        unlimited = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(connector=unlimited, timeout=timeout) as self.http:
            yield

    async def complete(self, request: Any) -> Any:
        try:
            body = {**await request.json()}
        except (TypeError, ValueError) as error:
            return web.json_response({"error": f"send a JSON object: {error}"}, status=400)

        name, conversation = uuid.uuid4().hex, str(body.pop("conversation_id", ""))
        headers, identity = {"X-Request-Id": name}, self.identity
        prefill = asyncio.create_task(self.prefill(request.path, headers, body, conversation))

        async def decode() -> Any:
            params = identity and {**identity, "do_remote_prefill": True, "remote_request_id": name}
            whole = body | {"kv_transfer_params": params or await prefill}
            return await self.http.post(self.decode_url + request.path, json=whole, headers=headers)

        decoding = asyncio.create_task(decode())
        try:
            # If prefill refuses the request, decode would wait for it in vain.
            await prefill
            async with await decoding as answer:
                return await self.relay(answer, request, conversation)
        except BaseException:
            prefill.cancel()
            decoding.cancel()
            raise

    async def prefill(
        self, path: str, headers: dict[str, str], body: dict[str, Any], conversation: str
    ) -> Any:
        """Returns the params for decode."""
        lengths = ("max_completion_tokens", "min_tokens", "stream_options")
        short = {name: value for name, value in body.items() if name not in lengths}
        params = self.histories.pop(conversation, {}) | {"do_remote_decode": True}
        short.update(max_tokens=1, stream=False, kv_transfer_params=params)
        async with self.http.post(self.prefill_url + path, json=short, headers=headers) as answer:
            if not answer.ok:
                refusal = web.HTTPBadRequest if answer.status < 500 else web.HTTPBadGateway
                raise refusal(text=await answer.text(), content_type=answer.content_type)
            params = (await answer.json()).get("kv_transfer_params")
        at_once = params and params.get("transfer_mode") == "push"
        self.identity = {name: params[name] for name in IDENTITY} if at_once else None
        return params

    async def relay(self, answer: Any, request: Any, conversation: str) -> Any:
        if conversation and answer.content_type == "application/json":
            whole = json.loads(await answer.read())
            if history := whole.pop("kv_transfer_params", None):
                self.histories[conversation] = history
                if len(self.histories) > CONVERSATIONS:
                    del self.histories[next(iter(self.histories))]
            return web.json_response(whole, status=answer.status)
        response = web.StreamResponse(status=answer.status)
        response.content_type = answer.content_type
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        return response


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", default="http://127.0.0.1:8100")
    parser.add_argument("--decode", default="http://127.0.0.1:8200")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    router, app = Router(args.prefill, args.decode), web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(router.session)
    app.add_routes(
        web.post(f"/v1/{path}", router.complete) for path in ("completions", "chat/completions")
    )
    # A client that leaves then aborts its request in the servers too.
    web.run_app(app, host="127.0.0.1", port=args.port, handler_cancellation=True, print=None)


if __name__ == "__main__":
    main()
