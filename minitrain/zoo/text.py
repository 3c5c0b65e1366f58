"""Data sets of tokens."""

from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

from minitrain.registry import DATASETS


@DATASETS.register_module
class TextDataset(Dataset[Any]):
    """A text file, cut into windows of `length` tokens; by default, Python's own help topics.

    Tokens are UTF-8 bytes, and a sample is (tokens, next tokens). With a Hugging Face `tokenizer`,
    a sample is the mapping that its models take. `start` and `stop` pick a share of the text.
    """

    def __init__(
        self,
        path: str | None = None,
        length: int = 128,
        start: float = 0.0,
        stop: float = 1.0,
        tokenizer: Any = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        if length < 1 or not 0 <= start < stop <= 1:
            raise ValueError("length must be 1 or more, and 0 <= start < stop <= 1.")
        if path is None:
            from pydoc_data.topics import topics

            text = "\n".join(topics.values())
        else:  # bytes that are not valid text are still bytes to learn from
            errors = "surrogateescape" if tokenizer is None else "strict"
            text = Path(path).expanduser().read_text(encoding, errors)
        text = text[int(start * len(text)) : int(stop * len(text))]
        if tokenizer is None:
            self.tokens = numpy.frombuffer(text.encode(errors="surrogateescape"), numpy.uint8)
        else:
            self.tokens = numpy.array(tokenizer(text, verbose=False)["input_ids"])
        self.length, self.as_mapping = int(length), tokenizer is not None
        if len(self.tokens) <= length:
            raise ValueError(
                f"{path or 'the text'} gives {len(self.tokens)} tokens, too few for one window of "
                f"{length} and the token after it. Use a longer text or a smaller length."
            )

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
        first = range(len(self))[index] * self.length
        window = torch.from_numpy(self.tokens[first : first + self.length + 1].astype(numpy.int64))
        if self.as_mapping:
            return {"input_ids": window[:-1], "labels": window[:-1]}
        return window[:-1], window[1:]


@DATASETS.register_module
class RandomTokens(Dataset[dict[str, Tensor]]):
    """Random `input_ids` and `labels`: enough to size a Hugging Face model without its data."""

    def __init__(self, vocabulary: int, length: int, size: int = 4096) -> None:
        self.vocabulary, self.length, self.size = map(int, (vocabulary, length, size))  # as 1e4

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        generator = numpy.random.default_rng(range(self.size)[index])
        tokens = torch.from_numpy(generator.integers(self.vocabulary, size=self.length))
        return {"input_ids": tokens, "labels": tokens}
