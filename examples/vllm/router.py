"""A small router for one prefill server and one decode server. It knows nothing of kvferry."""

import argparse
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web


class Router:
    def __init__(self, prefill: str, decode: str) -> None:
        self.prefill, self.decode = prefill, decode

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

        lengths = ("max_completion_tokens", "min_tokens", "stream_options")
        short = {name: value for name, value in body.items() if name not in lengths}
        short.update(max_tokens=1, stream=False, kv_transfer_params={"do_remote_decode": True})
        async with self.http.post(self.prefill + request.path, json=short) as answer:
            if not answer.ok:
                return await relay(answer, request)
            body["kv_transfer_params"] = (await answer.json()).get("kv_transfer_params")
        async with self.http.post(self.decode + request.path, json=body) as answer:
            return await relay(answer, request)


async def relay(answer: Any, request: Any) -> Any:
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
