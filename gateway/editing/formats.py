"""The ways in which models are asked to fill in the middle."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

FormatName = Literal["auto", "none", "qwen", "starcoder", "deepseek", "codellama", "codestral"]


@dataclass(frozen=True)
class FimFormat:
    prefix: str
    suffix: str
    middle: str | None  # Without one the suffix comes first, and the reply follows the prefix directly.
    others: tuple[str, ...] = ()  # That also end a reply, where the vocabulary has them.
    repository: tuple[str, str] | None = None  # The markers before a project's name, and before each file.
    needs_bos: bool = False

    @property
    def needed(self) -> list[str]:
        return [self.prefix, self.suffix, *filter(None, [self.middle])]

    @property
    def markers(self) -> list[str]:
        return [*self.needed, *self.others, *(self.repository or ())]


FORMATS: dict[str, FimFormat] = {
    "qwen": FimFormat(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|fim_pad|>", "<|endoftext|>", "<|file_separator|>", "<|end_of_text|>"),
        ("<|repo_name|>", "<|file_sep|>"),
    ),
    "starcoder": FimFormat(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<fim_pad>", "<|endoftext|>"), ("<repo_name>", "<file_sep>")
    ),
    "deepseek": FimFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<|EOT|>",)),  # noqa: RUF001
    "codellama": FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",), needs_bos=True),
    "codestral": FimFormat("[PREFIX]", "[SUFFIX]", None, ("[MIDDLE]",), needs_bos=True),
}


def find_format(vocabulary: Container[str], wanted: FormatName) -> FimFormat | None:
    """The one that is wanted if the vocabulary has its markers, else the first whose markers it has."""
    usable = {name: form for name, form in FORMATS.items() if all(marker in vocabulary for marker in form.needed)}
    return None if wanted == "none" else usable.get(wanted) or next(iter(usable.values()), None)
