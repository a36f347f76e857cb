"""Examples of random tokens, for measuring speed with nothing to download."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchyard.data_tools.tokenizing import Tokenized, TokenizedDataset


@dataclass(frozen=True)
class RandomExamples(TokenizedDataset):
    examples: int
    length: int
    vocabulary: int

    def __len__(self) -> int:
        return self.examples

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.full(len(indices), self.length)

    def __getitem__(self, index: Any) -> Any:
        ids = np.random.RandomState(range(self.examples)[index]).randint(self.vocabulary, size=self.length)
        return Tokenized(ids.astype(np.int32), np.arange(self.length) > 0)
