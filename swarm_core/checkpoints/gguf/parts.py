"""A model in one GGUF file, or in several named like NAME-00001-of-00003.gguf."""

import re

from gguf.constants import Keys

from swarm_core.checkpoints.files import Files
from swarm_core.checkpoints.gguf.header import Header, read_header
from swarm_core.errors import SwarmgateError

SUFFIX = re.compile(r"(?:-(?P<number>\d{5})-of-(?P<count>\d{5}))?(?P<extension>\.gguf)\Z", re.IGNORECASE | re.ASCII)
NUMBER, COUNT, TENSOR_COUNT = SPLIT_KEYS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)


def stem(file: str) -> str:
    """Return a file's name without .gguf and without its part number."""
    return SUFFIX.sub("", file) or file


def part_names(file: str) -> list[str]:
    """Return the names of all the parts, given any one of them."""
    found = SUFFIX.search(file)
    if not found or not int(found["count"] or 0):
        return [file]
    numbers = range(1, int(found["count"]) + 1)
    return [f"{file[: found.start('number')]}{number:05}{file[found.end('number') :]}" for number in numbers]


def read_model(files: Files, file: str) -> Header:
    """Read the headers of a file and its other parts, and give them as if the model were one file."""
    names = part_names(file)
    for name in names:  # A missing part is reported before any is fetched.
        files.size(name)
    metadata, stored = first = read_header(files, names[0])
    if len(names) == 1 and metadata.get(COUNT, 0) not in (0, 1):
        raise SwarmgateError(
            f"{file} is one part of a split model. Give all the parts their own names, like NAME-00001-of-00003.gguf."
        )
    if len(names) > 1:
        stored = {}
        for number, name in enumerate(names):
            part = read_header(files, name) if number else first
            place = [part.metadata.get(key) for key in SPLIT_KEYS]
            if place != [number, len(names), metadata.get(TENSOR_COUNT)] or part.stored.keys() & stored.keys():
                raise SwarmgateError(f"{name} is not part {number + 1} of {files.name}. Download all parts again.")
            stored |= part.stored
        if len(stored) != metadata.get(TENSOR_COUNT):
            raise SwarmgateError(f"The parts of {files.name} don't belong together. Download all of them again.")
    return Header({key: value for key, value in metadata.items() if key not in SPLIT_KEYS}, stored)
