import pytest

from jaxq.calibration import spend_bits
from jaxq.plan import Weight, make_plan

DAMAGE = {"a.q_proj": 0, "a.k_proj": 9, "a.o_proj": 4, "m.experts.0.w2": 0, "m.experts.1.w2": 1}
PLAN = make_plan([Weight(f"{name}.weight", (64, 1024), 2) for name in (*DAMAGE, "lm_head")], "nvfp4")


@pytest.mark.parametrize(("bits", "count"), [(4.6, 0), (5.3, 1), (6, 2), (7.5, 3), (9, 5)])
def test_groups_are_widened_by_their_damage_for_each_byte_while_the_budget_lasts(bits, count):
    plan = spend_bits(PLAN, {f"{name}.weight": each for name, each in DAMAGE.items()}, bits)
    widened = [name.removesuffix(".weight") for name, format in plan.formats.items() if format.name == "fp8_row"]
    assert widened == (["a.o_proj"] if count == 1 else list(DAMAGE)[:count])
    assert 8 * sum(plan[name].nbytes for name in plan.formats) <= bits * 5 * 64 * 1024


@pytest.mark.parametrize("bits", [4, float("nan")])
def test_too_few_bits(bits):
    with pytest.raises(ValueError, match=r"already take 4\.500"):
        spend_bits(PLAN, {}, bits)
