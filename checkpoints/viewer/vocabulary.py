"""What each token stands for, so that the viewer can show a completion token by token."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from grpo.errors import Damaged

# Byte-level tokenizers write a printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def vocabulary_in(file: Path) -> list[str | list[int]]:
    """By id, a token's text, or its bytes if it holds only a part of a character."""
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises no narrower type.
        raise Damaged(f"{file} is damaged: {error}.") from None
    # Decoded after another token, as some tokenizers drop the space at the start of a text.
    before = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
    pairs, start = [[*before, at] for at in range(tokenizer.get_vocab_size())], len(tokenizer.decode(before))
    texts = (text[start:] for text in tokenizer.decode_batch(pairs, skip_special_tokens=False))
    return [
        _bytes_of(tokenizer.id_to_token(at) or "") or text if "\N{REPLACEMENT CHARACTER}" in text else text
        for at, text in enumerate(texts)
    ]


def _bytes_of(token: str) -> list[int]:
    if single := re.fullmatch("<0x([0-9A-F]{2})>", token):  # As SentencePiece writes a byte.
        return [int(single[1], 16)]
    return [_BYTES[character] for character in token] if {*token} <= _BYTES.keys() else []
