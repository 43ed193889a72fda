"""The stacked LSTM of the LEAF benchmarks."""

from torch import Tensor, nn


class SequenceLSTM(nn.Module):
    """Reads tokens [batch, time], or without a `vocabulary` real numbers [batch, time, features].

    The head reads the state after the last real token, or with `every_step` the state after each.
    """

    def __init__(
        self, features: int, outputs: int, vocabulary: int | None, hidden: int, layers: int, every_step: bool
    ) -> None:
        super().__init__()
        self.every_step = every_step
        self.embedding = nn.Embedding(vocabulary, features) if vocabulary else nn.Identity()
        self.lstm = nn.LSTM(features, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask` is 0 at the padding, which follows a row's tokens."""
        states = self.lstm(self.embedding(input_ids))[0]
        if not self.every_step:
            states = states[:, -1] if attention_mask is None else _at_last_token(states, attention_mask)
        outputs: Tensor = self.head(states)
        return outputs


def _at_last_token(states: Tensor, mask: Tensor) -> Tensor:
    last = mask.long().cumsum(1).argmax(1)  # Of equal values, argmax takes the first.
    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
