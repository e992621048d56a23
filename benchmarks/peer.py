"""Measure Swarmgate beside llama.cpp, and draw the ratios.

python benchmarks/peer.py LLAMA_BIN GGUF_FOLDER [--model MODEL] [--cases one,three,far,file,file-three] [--plot X.svg]

GGUF_FOLDER holds NAME-F16.gguf and NAME-KIND.gguf for each of --kinds, and NAME-F16.gguf for the draft. In the cases
"file" and "file-three" both sides serve those files; in the others, ours is the model as the hub has it.
Subjects take turns on each of five prompts, twice for a file's decode.
A figure is the median, and a ratio the median of the prompts' ratios.
"""

import argparse
import bisect
import colorsys
import heapq
import inspect
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
from speed import FILLER, QUESTIONS, Endpoint
from stacks import Stacks

ROUNDS = 5
EDITS = [
    (bisect.bisect_right, "lo", "low"),
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (shlex.split, "lex", "lexer"),
    (heapq.heappushpop, "item", "value"),
    (statistics.median_low, "data", "numbers"),
]
Measure = Callable[[Endpoint, int, int], float]  # Tokens a second, given the prompt's number and the most tokens.


class Ratio(NamedTuple):
    case: str
    ours: float
    theirs: float
    ratio: float


def prose(subject: Endpoint, number: int, tokens: int) -> float:
    again = "Once more. " * (number // ROUNDS)  # So that no server has the prompt cached.
    return subject.ask(again + QUESTIONS[[0, 1, 3, 4, 7][number % ROUNDS]], tokens).decode_rate


def edit(subject: Endpoint, number: int, tokens: int, opening: str = "") -> float:
    function, old, new = EDITS[number]
    source = inspect.getsource(sys.modules[function.__module__.lstrip("_")])
    code = "def " + next(part for part in source.split("\ndef ") if part.startswith(function.__name__ + "("))
    question = (
        f"Rename `{old}` to `{new}` in this function, and print the whole function.\n\n```python\n{code.strip()}\n```"
    )
    begun = [{"role": "user", "content": question}, {"role": "assistant", "content": opening}]
    options = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False} if opening else {}
    return subject.ask(question, 2 * tokens, **options).decode_rate


def prefill(subject: Endpoint, number: int, tokens: int) -> float:
    timing = subject.ask(f"Text {number}. {FILLER * 26}What happened next in the story, and why?", 1)
    return timing.prompt_tokens / timing.first_s


def eight_streams(subject: Endpoint, number: int, tokens: int) -> float:
    start, questions = time.perf_counter(), (f"Task {number}.{at}. {text}" for at, text in enumerate(QUESTIONS))
    with ThreadPoolExecutor(8) as pool:
        total = sum(timing.tokens for timing in pool.map(lambda question: subject.ask(question, tokens), questions))
    return total / (time.perf_counter() - start)


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.ratios: list[Ratio] = []
        self._options, self._model = options, options.model

    def one(self) -> None:
        with Stacks() as stacks:
            urls = {}
            for quant in ("none", "int8", "int4"):
                invite = stacks.swarm(self._model, 1, "--quant", quant)
                urls[quant] = stacks.gateway(self._model, invite, "--quant", quant, "--no-speculation")
            urls["F16"] = stacks.llama(self._options.programs, self._gguf("F16"), 0, "-np", 8, "-c", 8192)
            pairs = {f"--quant {quant} decode, against our 16 bits": (quant, "none") for quant in ("int8", "int4")}
            self._compare("One server", prose, urls, {"decode": ("none", "F16")} | pairs)
            self._compare("One server", prefill, urls, {"prefill of 512": ("none", "F16")})
            self._compare("One server", eight_streams, urls, {"8 streams": ("none", "F16")})

    def three(self) -> None:
        with Stacks() as stacks:
            invite = stacks.swarm(self._model, 3)
            urls = {"plain": stacks.gateway(self._model, invite, "--no-speculation"), "rpc": self._rpc(stacks)}
            urls["lookup"] = stacks.gateway(self._model, invite)
            pairs = {"decode": ("plain", "rpc"), "prose with lookup, against without": ("lookup", "plain")}
            self._compare("Three servers", prose, urls, pairs)
            rows = httpx.get(f"{urls['lookup']}/swarm").json()["models"][0]["computed"]
            wrong, decoded = rows["guessed"] - rows["accepted"], ROUNDS * self._options.tokens
            print(f"Lookup on prose: {wrong} wrong guesses in {rows['rows']} rows, for at most {decoded} tokens")

    def file(self) -> None:
        for kind in self._options.kinds.split(","):
            with Stacks() as stacks:
                gguf, programs = self._gguf(kind), self._options.programs
                urls = {"ours": stacks.gateway(str(gguf), stacks.swarm(str(gguf), 1), "--no-speculation")}
                urls["one slot"] = stacks.llama(programs, gguf, 0, "-np", 1, "-c", 1024)
                self._compare(kind, prose, urls, {"decode": ("ours", "one slot")}, 2 * ROUNDS)
                self._compare(kind, prefill, urls, {"prefill of 512": ("ours", "one slot")})
                urls["eight slots"] = stacks.llama(programs, gguf, 0, "-np", 8, "-c", 8192)
                self._compare(kind, eight_streams, urls, {"8 streams": ("ours", "eight slots")})

    def file_three(self) -> None:
        for kind in self._options.kinds.split(","):
            with Stacks() as stacks:
                gguf = str(self._gguf(kind))
                urls = {"ours": stacks.gateway(gguf, stacks.swarm(gguf, 3), "--no-speculation")}
                urls["rpc"] = self._rpc(stacks, kind=kind)
                self._compare(kind, prose, urls, {"three servers, decode": ("ours", "rpc")})

    def far(self) -> None:
        with Stacks(rtt_ms=50) as stacks:
            invite, draft = stacks.swarm(self._model, 3), self._options.draft
            urls = {"lookup": stacks.gateway(self._model, invite), "rpc": self._rpc(stacks)}
            urls["draft"] = stacks.gateway(self._model, invite, "--draft", draft)
            edits, proses = {"editing": ("lookup", "rpc")}, {"prose with --draft": ("draft", "rpc")}
            edits["editing with --draft"], proses["prose without"] = ("draft", "rpc"), ("lookup", "rpc")
            if not self._options.plain_peer:
                urls["rpc lookup"] = self._rpc(stacks, "--spec-type", "ngram-simple")
                small = ("--spec-type", "draft-simple", "-md", self._gguf("F16", draft), "-ngld", 0, "-devd", "none")
                urls["rpc draft"] = self._rpc(stacks, *small)
                edits["editing, against its lookup"] = ("lookup", "rpc lookup")
                proses["prose with --draft, against its draft"] = ("draft", "rpc draft")
            self._compare("50 ms links", edit, urls, edits)
            code_only = {"editing, with the reply begun at its code": ("lookup", "rpc")}
            self._compare("50 ms links", partial(edit, opening="```python"), urls, code_only)
            self._compare("50 ms links", prose, urls, proses)

    def _rpc(self, stacks: Stacks, *flags: object, kind: str = "F16") -> str:
        return stacks.llama(self._options.programs, self._gguf(kind), 3, "-np", 1, "-c", 2048, *flags)

    def _gguf(self, kind: str, model: str | None = None) -> Path:
        return Path(self._options.ggufs) / f"{(model or self._model).rpartition('/')[2]}-{kind}.gguf"

    def _compare(
        self,
        group: str,
        measure: Measure,
        urls: dict[str, str],
        pairs: dict[str, tuple[str, str]],
        rounds: int = ROUNDS,
    ) -> None:
        subjects = {name: Endpoint(f"{urls[name]}/v1", None, None) for pair in pairs.values() for name in pair}
        for subject in subjects.values():
            subject.ask("Say hello.", 4)
        rates: dict[str, list[float]] = {name: [] for name in subjects}
        for number in range(rounds):
            for name, subject in subjects.items():
                rates[name].append(measure(subject, number, self._options.tokens))
        for case, (ours, theirs) in pairs.items():
            ratios = sorted(one / other for one, other in zip(rates[ours], rates[theirs], strict=True))
            row = Ratio(f"{group}, {case}", *map(statistics.median, (rates[ours], rates[theirs], ratios)))
            self.ratios.append(row)
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(f"| {row.case} | {row.ours:.1f} | {row.theirs:.1f} | {row.ratio:.2f} | {spread} |", flush=True)


def plot(title: str, ratios: list[Ratio]) -> str:
    left, height = 390, 24 * len(ratios) + 50
    unit = 380 / max(row.ratio for row in ratios)
    shapes = [
        f'<rect width="830" height="{height}" fill="white"/><text x="10" y="22" font-weight="bold">{title}</text>'
    ]
    for y, row in zip(range(38, height, 24), ratios, strict=False):
        colour, end = "#2a7ab0" if row.ratio >= 1 else "#c0603a", left + row.ratio * unit
        shapes += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{row.case}</text>',
            f'<rect x="{left}" y="{y}" width="{end - left:.1f}" height="17" fill="{colour}"/>',
            f'<text x="{max(end, left + unit) + 6:.1f}" y="{y + 13}">{row.ratio:.2f}x</text>',
        ]
    shapes.append(f'<path d="M{left + unit:.1f} 32V{height - 10}" stroke="black" stroke-dasharray="3"/>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 830 {height}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder with llama-server and ggml-rpc-server")
    parser.add_argument("ggufs", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", default="one,three,far")
    parser.add_argument("--kinds", default="Q4_0,Q4_K_M,Q8_0", help="of the files that both sides serve")
    parser.add_argument("--tokens", type=int, default=64, help="most tokens in a reply, and twice that in an edit")
    parser.add_argument("--plain-peer", action="store_true", help="leave out llama.cpp's own speculation")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    run = Run(options)
    print("| Case | Ours, tokens/s | The other's | Ratio | Its range |\n|---|---|---|---|---|")
    for case in options.cases.split(","):
        {"one": run.one, "three": run.three, "far": run.far, "file": run.file, "file-three": run.file_three}[case]()
    if options.plot:
        options.plot.write_text(plot(f"{options.model}: speed against llama.cpp. The line is parity.", run.ratios))


if __name__ == "__main__":
    main()
