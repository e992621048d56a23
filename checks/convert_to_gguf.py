"""Run llama.cpp's converter many times, and pay for its imports once.

python checks/convert_to_gguf.py LLAMA_CPP

Each line of the input is a JSON list of the converter's arguments, and is answered by a line with its exit code.
This has a process of its own since the converter brings its own copy of the gguf package.
"""

import importlib
import json
import multiprocessing
import os
import sys


def convert(converter, arguments):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The output is for the answers.
    sys.argv[1:] = arguments
    converter.main()


def main():
    sys.path.insert(0, sys.argv[1])
    converter = importlib.import_module("convert_hf_to_gguf")
    importlib.import_module("transformers.models.auto.tokenization_auto")
    # The converter knows published tokenizers by a hash, and the tiny models' is none of them.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for line in sys.stdin:
        # It keeps state in its classes, so each run gets a copy of them.
        run = multiprocessing.get_context("fork").Process(target=convert, args=(converter, json.loads(line)))
        run.start()
        run.join()
        print(run.exitcode, flush=True)


if __name__ == "__main__":
    main()
