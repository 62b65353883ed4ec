"""Attention's kernels, with tokens that fill no tile."""

import pytest

from tests.ops.attention.support import assert_kernels_agree, errors
from tests.oracle import F32

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("format", "width"), [("fp8", 64), (None, 128)])
def test_both_passes(format, width):
    case = (131, 197, 2, 1, width), {"local_window_size": (150, 70), "sinks": F32([0, 1])}
    assert_kernels_agree(errors(case, format, "mosaic"), format)
