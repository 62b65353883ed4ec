"""For kernels that cannot read 6-bit codes: a temporary copy in E4M3, which holds every FP6 value."""

import dataclasses

from jaxq.formats.dtypes import E2M3, E3M2, E4M3
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray


def without_fp6(operand: Operand) -> Operand:
    if not isinstance(operand, QArray) or operand.format.element not in (E2M3, E3M2):
        return operand
    element = operand.format.codes
    codes = PORTABLE.narrow(element.decode(element.unpack(operand.codes), PORTABLE), E4M3)
    return dataclasses.replace(operand, codes=codes, format=dataclasses.replace(operand.format, element=E4M3))
