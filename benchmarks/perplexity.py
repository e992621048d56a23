"""Measure what quantizing costs, as llama-perplexity does: the second half of each 512 tokens is scored.

python benchmarks/perplexity.py [--model MODEL] [--llama LLAMA_BIN GGUF_FOLDER]

The text is the start of Python's own language reference, from the standard library.
"""

import argparse
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import httpx
from stacks import Stacks

CHUNK, CHUNKS = 512, 16
TEXT = "\n".join(topics[name] for name in sorted(topics))[:100_000]


def ours(model: str, quant: str) -> float:
    with Stacks() as stacks:
        url = stacks.gateway(model, stacks.swarm(model, 1, "--quant", quant), "--quant", quant)
        tokens = httpx.post(f"{url}/tokenize", json={"content": TEXT}, timeout=60).json()["tokens"]
        chunks = [tokens[at : at + CHUNK] for at in range(0, CHUNKS * CHUNK, CHUNK)]
        body = {"prompt": chunks, "echo": True, "logprobs": 0, "max_tokens": 0}
        choices = httpx.post(f"{url}/v1/completions", json=body, timeout=3600).raise_for_status().json()["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 :]]
    return math.exp(-sum(scores) / len(scores))


def theirs(programs: Path, gguf: Path) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(TEXT)
        file.flush()
        command = [programs / "llama-perplexity", "-m", gguf, "-f", file.name, "-c", CHUNK, "--chunks", CHUNKS]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([0-9.]+)", result.stdout + result.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama", nargs=2, type=Path, metavar=("LLAMA_BIN", "GGUF_FOLDER"))
    options = parser.parse_args()
    results = [{quant: ours(options.model, quant) for quant in ("none", "int8", "int4")}]
    if options.llama:
        programs, stem = options.llama[0], options.llama[1] / options.model.rpartition("/")[2]
        results.append({kind: theirs(programs, Path(f"{stem}-{kind}.gguf")) for kind in ("F16", "Q8_0", "Q4_0")})
    for values in results:
        whole = next(iter(values.values()))
        for name, value in values.items():
            print(f"| {name} | {value:.3f} | {value / whole - 1:+.2%} |")


if __name__ == "__main__":
    main()
