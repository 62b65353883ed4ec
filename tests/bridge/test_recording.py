"""The parts of recording that need no GPU."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax._src.lib import xla_client
from torch.utils.flop_counter import FlopCounterMode

from torch_bridge.runtime import private
from torch_bridge.runtime.recording import marker
from torch_bridge.runtime.recording.steps import Buffer, Slot, Unrecordable, check_program, find_slots, in_order


def test_slots_are_the_words_that_point_into_buffers():
    buffers = [Buffer(0x1000, 0x100), Buffer(0, 0), Buffer(0x1100, 0x80)]
    words = [0, 0x1000, 0x10FF, 0x0FFF, 0x1100, 0x1180, 0x1181]
    assert find_slots(words, buffers) == [Slot(1, 0, 0), Slot(2, 0, 0xFF), Slot(4, 2, 0), Slot(5, 2, 0x80)]


def test_a_word_in_two_buffers_is_refused():
    with pytest.raises(Unrecordable, match="overlap"):
        find_slots([24], [Buffer(16, 16), Buffer(24, 4)])


def test_order_comes_from_the_edges():
    edges = ["ab", "ac", "bd", "cd"]
    order = in_order("dxcba", edges)
    assert sorted(order) == list("abcdx")
    assert all(order.index(before) < order.index(after) for before, after in edges)


def hlo(function):
    return jax.jit(function).lower(jnp.ones(64)).compile().as_text()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x * 2, x), "control flow"),
        (lambda x: jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x), "control flow"),
        (lambda x: jax.pure_callback(abs, x, x), "callback"),
    ],
)
def test_programs_that_a_replay_could_not_repeat(function, reason):
    with pytest.raises(Unrecordable, match=reason):
        check_program(hlo(function))


def test_a_counted_loop_can_be_repeated():
    text = hlo(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: jnp.sort(x)[::-1] + 1, x))
    assert " while(" in text
    check_program(text)


def test_the_marker_speaks_this_xlas_c_api():
    x, heard = jax.device_put(jnp.arange(4.0), jax.devices("cpu")[0]), []
    with marker.listening(lambda *answer: heard.append(answer)):
        outputs = jax.block_until_ready(jax.jit(lambda x: marker.mark([x + 1, x], "cpu"))(x))
    assert [each.tolist() for each in outputs] == [[1, 2, 3, 4], [0, 1, 2, 3]]
    [(stream, in_temporary)] = heard
    assert stream == 0
    assert in_temporary not in [0, *(each.unsafe_buffer_pointer() for each in outputs)]


def test_the_private_names_of_torch_and_jax_have_not_moved():
    assert not private.is_intercepted()
    assert not private.has_tangents([])
    with FlopCounterMode(display=False):
        assert private.is_intercepted()
    assert callable(xla_client.make_c_api_client)
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert private.current_stream(stream.device_index) == stream.cuda_stream
