"""A real router on loopback, in front of servers that stand in for vLLM."""

import asyncio
import contextlib

import httpx

from kvferry.serve.api import json_response, listen, serving, url_of
from kvferry.serve.router.app import Router
from kvferry.serve.router.config import RouterConfig


def answering(body):
    async def route(request):
        return json_response(body)

    return route


@contextlib.asynccontextmanager
async def client_of(prefills, decodes, policy="round-robin", api_key="secret", **settings):
    async with contextlib.AsyncExitStack() as stack:
        router = Router(RouterConfig(policy=policy, api_key=api_key, **settings))
        for role, stand_ins in (("prefill", prefills), ("decode", decodes)):
            for stand_in in stand_ins:
                listener = listen("127.0.0.1", 0)
                router.fleet.add(role, url_of(listener))
                await stack.enter_async_context(serving(stand_in.app, listener))
        listener = listen("127.0.0.1", 0)
        client = httpx.AsyncClient(base_url=url_of(listener), trust_env=False, timeout=60)
        await stack.enter_async_context(router.serving(listener))
        await stack.enter_async_context(client)
        while not all(one["ready"] for one in (await client.get("/status")).json()["workers"]):
            await asyncio.sleep(0.01)
        yield client
