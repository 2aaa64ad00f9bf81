"""A rank's work in one iteration."""

from __future__ import annotations


class Counts:
    """Tokens that the script counts win over its framework's, and those win over the tokens in the model's inputs.

    Two are made for every iteration, so an object holds only the counts that differ from the class's.
    """

    given_tokens: int | None = None
    flops: float | None = None
    framework_tokens: int = 0
    # The rest is read from the model's inputs.
    input_tokens: int = 0
    samples: int = 0
    unlike_batches: int = 0  # forwards that leave it unclear how many samples there were
    decoder_tokens: int = 0
    real_tokens: int = 0
    tokens_with_mask: int = 0  # the input tokens of which it is known whether they are padding
    # These are worked out from what the job runs.
    seen_flops: float | None = None
    hardware_flops: float | None = None
    generated_tokens: int = 0
    prompt_tokens: int = 0
    steps: int = 0

    def add(self, other: Counts) -> None:
        for name, amount in vars(other).items():
            if amount is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)

    def forget_inputs(self) -> None:
        self.input_tokens = self.samples = self.decoder_tokens = self.real_tokens = self.tokens_with_mask = 0
        self.unlike_batches = 0

    @property
    def were_given(self) -> bool:
        return self.given_tokens is not None or self.flops is not None

    @property
    def tokens(self) -> int | None:
        return self.framework_tokens or self.input_tokens or None if self.given_tokens is None else self.given_tokens

    def after_tokens(self) -> tuple[float | None, ...]:
        """The rest of the schema's `COUNTS`."""
        padding_is_known = self.input_tokens and self.tokens_with_mask == self.input_tokens
        flops, hardware_flops = (self.seen_flops, self.hardware_flops) if self.flops is None else (self.flops, None)
        samples = None if self.unlike_batches else self.samples or None
        of_inputs = samples, self.decoder_tokens or None, self.real_tokens if padding_is_known else None
        generated = self.generated_tokens or None, self.prompt_tokens or None, self.steps or None
        return flops, *of_inputs, hardware_flops, *generated
