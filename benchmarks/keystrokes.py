"""Measure code completion as editors use it: a warm prompt against a cold one, and keystrokes that cancel each other.

python benchmarks/keystrokes.py [http://127.0.0.1:8000]

Times are to the first piece of text. The code is from Python's standard library.
"""

import argparse
import asyncio
import inspect
import json
import secrets
import statistics
import textwrap
import time
from typing import Any

import httpx

PROMPT_TOKENS, LONG_TOKENS, ROUNDS = 1500, 4000, 5
TYPED = "    total = sum(len(word) for word in words if word)"[:50]
SUFFIX = "\n    return total\n"
HURRIED_S = 0.05
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]


class Editor:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http

    async def post(self, route: str, **body: Any) -> Any:
        return (await self.http.post(route, json=body)).raise_for_status().json()

    async def code(self, module: Any, tokens: int) -> str:
        """Whole lines that no earlier request began with."""
        text = f"# {secrets.token_hex(4)}\n{inspect.getsource(module)}"
        ids = (await self.post("/tokenize", prompt=text))["tokens"][:tokens]
        return str((await self.post("/detokenize", tokens=ids))["prompt"]).rpartition("\n")[0] + "\n"

    async def first_text(self, prefix: str) -> float:
        """Hangs up on getting it, as the next keystroke would."""
        body = {"prompt": prefix, "suffix": SUFFIX, "max_tokens": 64, "temperature": 0, "stream": True}
        start = time.perf_counter()
        async with self.http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                choice = json.loads(line[6:])["choices"][0] if line else {}
                if choice.get("text") or choice.get("finish_reason"):
                    break
        return time.perf_counter() - start

    async def type_line(self, file: str) -> list[float]:
        return [await self.first_text(file + TYPED[:end]) for end in range(1, len(TYPED) + 1)]

    async def hurry(self, file: str) -> float:
        """Each keystroke cancels the last, answered or not. Returns the wait for the last one."""
        for end in range(1, len(TYPED)):
            request = asyncio.create_task(self.first_text(file + TYPED[:end]))
            await asyncio.sleep(HURRIED_S)
            request.cancel()
        return await self.first_text(file + TYPED)

    async def load(self) -> dict[str, int]:
        return dict((await self.http.get("/swarm")).json()["models"][0]["requests"])

    async def cached(self, route: str, **body: Any) -> str:
        usage = (await self.post(route, max_tokens=1, **body))["usage"]
        return f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']}"


def summary(times: list[float]) -> str:
    return f"median {statistics.median(times):.3f} s, 95th percentile {statistics.quantiles(times, n=20)[-1]:.3f} s"


async def measure(editor: Editor) -> None:
    cold, warm = [], []
    for _ in range(ROUNDS):
        file = await editor.code(textwrap, PROMPT_TOKENS)
        cold.append(await editor.first_text(file + "    words = text.split()\n    first = "))
        warm.append(await editor.first_text(file + "    words = sorted(set(text.lower().split()))\n    first = "))
    ratio = statistics.median(one / other for one, other in zip(warm, cold, strict=True))
    print(f"Cold {statistics.median(cold):.2f} s, after a changed line {statistics.median(warm):.3f} s: {ratio:.1%}")
    print(f"{len(TYPED)} keystrokes alone: {summary(await editor.type_line(file))}")
    last = await editor.hurry(file + "\n")
    await asyncio.sleep(1)
    print(f"Every {HURRIED_S} s: the last took {last:.3f} s, and a second later: {await editor.load()}")

    earlier = [{"role": "user", "content": f"{secrets.token_hex(4)} " + "Tell me about the sea. " * 20}]
    await editor.post("/v1/chat/completions", messages=earlier, max_tokens=8)
    document = [{"role": "user", "content": await editor.code(argparse, LONG_TOKENS)}]
    chat = asyncio.create_task(
        editor.post("/v1/chat/completions", messages=STORY, min_new_tokens=4000, max_tokens=4000)
    )
    prefill = asyncio.create_task(editor.post("/v1/chat/completions", messages=document, max_tokens=1))
    await asyncio.sleep(1)
    times = await editor.type_line(file + "\n\n")
    print(f"Beside a chat and a prefill: {summary(times)}. Both ran throughout: {not (chat.done() or prefill.done())}")
    chat.cancel()
    await prefill
    for name, messages in {"An earlier chat": earlier, "The chat": STORY, "The long prompt": document}.items():
        print(f"{name}, sent again: {await editor.cached('/v1/chat/completions', messages=messages)} tokens cached")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    async with httpx.AsyncClient(base_url=parser.parse_args().url, timeout=600) as http:
        await measure(Editor(http))


if __name__ == "__main__":
    asyncio.run(main())
