"""Compares a tokenizer's tokens with the rows of its model's embedding."""

from collections.abc import Mapping

import numpy as np

from grpo.errors import BadInput, some_of

# Embeddings are padded to a round size, by far less than both of these.
_SPARE_ROWS, _SPARE_SHARE = 4096, 0.1


class Vocabulary:
    def __init__(self, size: int, added_tokens: Mapping[str, int], rows: int | None) -> None:
        """`size` counts the added tokens too. Raises `BadInput` if ordinary text could have tokens without a row."""
        self.size, self.rows = size, rows or size
        self._unembedded = {at: token for token, at in added_tokens.items() if at >= self.rows}
        if size - len(self._unembedded) > self.rows:
            raise BadInput(
                f"`model.name`: its tokenizer has {size:,} tokens, and its embedding only {self.rows:,} rows. "
                "The tokenizer's files are probably another model's."
            )

    @property
    def unembedded(self) -> list[str]:
        """Tokens that were added to the tokenizer alone. Some published models have one, so only its use is refused."""
        return list(self._unembedded.values())

    @property
    def warnings(self) -> list[str]:
        if self._unembedded:
            return [f"The model can neither read nor write these tokens of its tokenizer: {some_of(self.unembedded)}."]
        if self.rows - self.size > max(_SPARE_ROWS, _SPARE_SHARE * self.rows):
            return [
                f"The tokenizer has {self.size:,} tokens for {self.rows:,} rows of the embedding. Is it the model's?"
            ]
        return []

    def embedded(self, ids: np.ndarray, origin: str) -> np.ndarray:
        """Returns `ids`, if the model can read them all."""
        if len(beyond := ids[ids >= self.rows]):
            raise BadInput(
                f"{origin} has the token {self._unembedded[beyond[0]]} with the id {beyond[0]}, but the model's "
                f"embedding has only {self.rows:,} rows. The token was added to the tokenizer without "
                "`resize_token_embeddings`. Save the model again after that call, or with its first tokenizer."
            )
        return ids
