"""Measure what quantizing costs, as llama-perplexity does: the second half of each 512 tokens is scored.

python benchmarks/perplexity.py [--model MODEL] [--llama LLAMA_BIN GGUF_FOLDER] [--kinds Q4_0,Q8_0] [--quant none,int4]

With --llama, both sides also score each of the files NAME-KIND.gguf, and all runs take llama.cpp's tokens.
The text is the start of Python's own language reference, from the standard library.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import httpx
from stacks import Stacks

CHUNK = 512
TEXT = "\n".join(topics[name] for name in sorted(topics))[:100_000]


def ours(model: str, quant: str, tokens: list[int] | None, count: int) -> float:
    with Stacks() as stacks:
        url = stacks.gateway(model, stacks.swarm(model, 1, "--quant", quant), "--quant", quant)
        tokens = tokens or httpx.post(f"{url}/tokenize", json={"content": TEXT}, timeout=60).json()["tokens"]
        chunks = [tokens[at : at + CHUNK] for at in range(0, count * CHUNK, CHUNK)]
        body = {"prompt": chunks, "echo": True, "logprobs": 0, "max_tokens": 0}
        choices = httpx.post(f"{url}/v1/completions", json=body, timeout=3600).raise_for_status().json()["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 :]]
    return math.exp(-sum(scores) / len(scores))


def run_on_text(program: Path, gguf: Path, *flags: object) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(TEXT)
        file.flush()
        command = [program, "-m", gguf, "-f", file.name, "--no-escape", *flags]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def theirs(programs: Path, gguf: Path, count: int) -> float:
    result = run_on_text(programs / "llama-perplexity", gguf, "-c", CHUNK, "--chunks", count)
    return float(re.findall(r"PPL = ([0-9.]+)", result.stdout + result.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama", nargs=2, type=Path, metavar=("LLAMA_BIN", "GGUF_FOLDER"))
    parser.add_argument("--kinds", default="Q4_0,Q4_K_M,Q8_0")
    parser.add_argument("--quant", default="none,int8,int4")
    parser.add_argument("--chunks", type=int, default=16)
    options, files, tokens = parser.parse_args(), {}, None
    if options.llama:
        programs, stem = options.llama[0], options.llama[1] / options.model.rpartition("/")[2]
        files = {kind: Path(f"{stem}-{kind}.gguf") for kind in options.kinds.split(",")}
        tokens = json.loads(run_on_text(programs / "llama-tokenize", next(iter(files.values())), "--ids").stdout)
    for quant in filter(None, options.quant.split(",")):
        print(f"| --quant {quant} | {ours(options.model, quant, tokens, options.chunks):.3f} |", flush=True)
    for kind, gguf in files.items():
        own, other = ours(str(gguf), "none", tokens, options.chunks), theirs(programs, gguf, options.chunks)
        print(f"| {kind} | {own:.3f} | {other:.3f} | {own / other - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
