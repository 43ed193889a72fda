"""Scheduling a capture on several streams, with stand-ins that only note which launch waits for which."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from widefed.compiler.gpu import streams
from widefed.compiler.torch_internals import Intercept


class Stream:
    """`done` holds the launches that are sure to have ended before its next one starts."""

    def __init__(self):
        self.done = set()

    def record_event(self):
        return set(self.done)

    def wait_event(self, event):
        self.done |= event


def capture(additions, count, held_bytes=1 << 30):
    """Each addition is tensors[target] += tensors[source] * 2. Returns what is done before each launch."""
    pool, before, current = [Stream() for _ in range(count)], [], []
    tensors = [torch.zeros(4) for _ in range(5)]

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def launch(op, args, kwargs):
        if not op.is_view:
            stream = current[-1] if current else pool[0]
            before.append(set(stream.done))
            stream.done.add(len(before) - 1)
        return op(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "stream", on)
        scheduler = streams.StreamScheduler(pool, held_bytes)
        with Intercept(launch), Intercept(scheduler):
            for target, source in additions:
                tensors[target][:2].add_(tensors[source][2:] * 2)
        scheduler.join()
    assert pool[0].done == set(range(2 * len(additions)))
    return before


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=25),
    st.integers(1, 6),
    st.sampled_from([40, 1 << 30]),
)
def test_launches_that_touch_one_tensor_keep_their_order(additions, count, held_bytes):
    before = capture(additions, count, held_bytes)
    for later, (target, source) in enumerate(additions):
        assert 2 * later in before[2 * later + 1]
        for earlier, (written, read) in enumerate(additions[:later]):
            assert source != written or 2 * earlier + 1 in before[2 * later]
            assert target != written or 2 * earlier + 1 in before[2 * later + 1]
            assert target != read or 2 * earlier in before[2 * later + 1]


def test_independent_launches_do_not_wait():
    assert capture([(0, 4), (1, 4), (2, 4)], 3) == [set(), {0}, set(), {2}, set(), {4}]
