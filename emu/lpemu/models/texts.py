"""Cuts the user's texts into the windows that a model reads."""

from typing import Any, NamedTuple

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array

_USUAL_WINDOW = 512


class Window(NamedTuple):
    text: int
    tokens: Array


def windows_of(
    text: Any, model: Any, tokenizer: Any, window: int | None, max_tokens: int | None
) -> list[Window]:
    """Windows do not overlap. If a text starts with the model's first token of a sequence, each of them does."""
    config = model.config.get_text_config()
    longest = max(getattr(config, "max_position_embeddings", None) or 0, 0) or 2**31 - 1
    size = min(_USUAL_WINDOW, longest) if window is None else whole_number("window", window, 2, longest)
    most = None if max_tokens is None else whole_number("max_tokens", max_tokens, 2)
    windows = []
    for number, one in enumerate(_listed(text)):
        tokens = _tokens(f"text {number}", one, tokenizer, len(model.get_input_embeddings().weight))[:most]
        lead = int(tokens[0] == getattr(config, "bos_token_id", None))
        for start in range(lead, len(tokens) - 1 + lead, size - lead):
            windows.append(
                Window(number, np.concatenate([tokens[:lead], tokens[start : start + size - lead]]))
            )
    return windows


def _listed(text: Any) -> list[Any]:
    if hasattr(text, "keys") and "input_ids" in text:
        masks = text.get("attention_mask")
        rows = _listed(text["input_ids"])
        if masks is None:
            return rows
        return [as_array(row)[as_array(mask) > 0] for row, mask in zip(rows, _listed(masks), strict=True)]
    if isinstance(text, str):
        return [text]
    if not (isinstance(text, list | tuple) or getattr(text, "ndim", 0) > 0):
        raise TypeError(f"text must be a string, token ids, or a list of either, not {type(text).__name__}")
    return list(text) if len(text) and (isinstance(text[0], str) or np.ndim(text[0])) else [text]


def _tokens(what: str, text: Any, tokenizer: Any, vocabulary: int) -> Array:
    if isinstance(text, str):
        what = f"the text {text[:40]!r}"
        if tokenizer is None:
            raise TypeError("text is a string, so give tokenizer=; or give token ids")
        text = tokenizer(text, verbose=False)["input_ids"]
    tokens = as_array(text, what)
    # As a tokenizer gives it with return_tensors.
    tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
    if tokens.ndim != 1 or len(tokens) < 2:
        found = f"{len(tokens)} token(s)" if tokens.ndim == 1 else f"tokens of shape {tokens.shape}"
        raise ValueError(f"{what} has {found}; it needs a row of two or more")
    if tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError(
            f"{what} holds {tokens.dtype} from {tokens.min()} to {tokens.max()}; "
            f"the model's token ids are whole numbers from 0 to {vocabulary - 1}"
        )
    return tokens.astype(np.int64)
