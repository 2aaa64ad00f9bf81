"""A rank's work in one iteration."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Counts:
    """Tokens that the script counts win over its framework's, and those win over the tokens in the model's inputs."""

    given_tokens: int | None = None
    flops: float | None = None
    framework_tokens: int = 0
    # The rest is read from the model's inputs.
    input_tokens: int = 0
    samples: int = 0
    decoder_tokens: int = 0
    real_tokens: int = 0
    tokens_with_mask: int = 0  # the input tokens of which it is known whether they are padding

    def add(self, other: Counts) -> None:
        for name, amount in vars(other).items():
            if amount is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)

    @property
    def were_given(self) -> bool:
        return self.given_tokens is not None or self.flops is not None

    @property
    def tokens(self) -> int | None:
        return self.framework_tokens or self.input_tokens or None if self.given_tokens is None else self.given_tokens

    def of_inputs(self) -> tuple[int | None, int | None, int | None]:
        """The samples, the decoder's tokens and the real tokens."""
        padding_is_known = self.input_tokens and self.tokens_with_mask == self.input_tokens
        return self.samples or None, self.decoder_tokens or None, self.real_tokens if padding_is_known else None
