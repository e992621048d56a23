"""Measure how time and memory grow with the context and with the streams, and a stream on a thin link.

python benchmarks/sweeps.py [--model MODEL]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from speed import FILLER, QUESTIONS, Endpoint
from stacks import Stacks

TOKENS = 48


class Swarm:
    def __init__(self, stacks: Stacks, model: str, *flags: str) -> None:
        self.url = stacks.gateway(model, stacks.swarm(model, 3), "--no-speculation", *flags)
        self.subject = Endpoint(f"{self.url}/v1", None, None)
        self.subject.ask("Say hello.", 4)
        self._servers = [psutil.Process(server.pid) for server in stacks.servers]
        self._idle = self._resident()

    def growth(self) -> str:
        """The pool holds what the last requests used, so this is their cache."""
        time.sleep(0.5)
        return f"{(self._resident() - self._idle) / 1e6:,.0f} MB"

    def decode_rate(self, question: str, tokens: int = TOKENS) -> float:
        return self.subject.ask(question, tokens, min_new_tokens=tokens).decode_rate

    def _resident(self) -> int:
        return sum(server.memory_info().rss for server in self._servers)


def contexts(swarm: Swarm) -> None:
    for sentences in (20, 220):
        timings = [
            swarm.subject.ask(FILLER * sentences + text, TOKENS, min_new_tokens=TOKENS) for text in QUESTIONS[:5]
        ]
        rate = statistics.median(timing.decode_rate for timing in timings)
        print(
            f"{timings[0].prompt_tokens} tokens of context: {1000 / rate:.1f} ms a token, {swarm.growth()}", flush=True
        )


def streams(swarm: Swarm) -> None:
    for count in (1, 8, 64):
        with ThreadPoolExecutor(count) as pool:
            questions = [f"{count}.{at}. {QUESTIONS[at % len(QUESTIONS)]}" for at in range(count)]
            start = time.perf_counter()
            rate = statistics.median(pool.map(swarm.decode_rate, questions))
        total = count * TOKENS / (time.perf_counter() - start)
        print(f"{count} streams: {1000 / rate:.1f} ms a token each, {total:.0f} tokens/s in all, {swarm.growth()}")


def thin_link(swarm: Swarm, wire: str) -> None:
    time.sleep(12)  # Until the links are measured.
    alone = swarm.decode_rate(QUESTIONS[0])
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": FILLER * 220, "max_tokens": 1}
        long = pool.submit(httpx.post, f"{swarm.url}/v1/completions", json=body, timeout=600)
        beside, overlapped = swarm.decode_rate(QUESTIONS[1]), not long.done()
    print(f"20 Mbit/s, {wire}: {1000 / alone:.0f} ms a token, {1000 / beside:.0f} beside a prefill ({overlapped=})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    for sweep, flags in ((contexts, ("--pool-sessions", "1")), (streams, ())):
        with Stacks() as stacks:
            sweep(Swarm(stacks, model, *flags))
    for wire in ("float32", "float16"):
        with Stacks(mbit=20) as stacks:
            thin_link(Swarm(stacks, model, "--wire-dtype", wire), wire)


if __name__ == "__main__":
    main()
