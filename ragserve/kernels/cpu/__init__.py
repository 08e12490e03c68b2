"""The CPU's kernels, written as LLVM vector code and compiled on the machine that runs them."""

from dataclasses import replace
from functools import partial

from ragserve.kernels.cpu import attention, experts, pointwise, products, recurrence
from ragserve.kernels.cpu.instructions import PORTABLE, instruction_set
from ragserve.kernels.table import REFERENCE, Kernels


def cpu_kernels(name: str) -> Kernels:
    """The table for `auto`, `reference`, or the instruction set of that name. Activations must be float32."""
    if name == REFERENCE.name:
        return REFERENCE
    instructions = instruction_set(name)
    kernels = Kernels(
        name=instructions.name,
        products=partial(products.products, instructions),
        feed_experts=partial(experts.feed_experts, instructions),
        expands=partial(products.expands, instructions),
    )
    if instructions is PORTABLE:  # torch knows this processor's vectors, and portable code does not.
        return kernels
    return replace(
        kernels,
        dequantize=partial(products.dequantize, instructions),
        route=partial(experts.route, instructions),
        dot=partial(pointwise.dot, instructions),
        sigmoid=partial(pointwise.activate, instructions, "logistic"),
        softplus=partial(pointwise.activate, instructions, "softplus"),
        rms_norm=partial(pointwise.rms_norm, instructions),
        gate=partial(pointwise.gate, instructions),
        add_and_gelu=partial(pointwise.add_and_gelu, instructions),
        rotate_and_store=partial(attention.rotate_and_store, instructions),
        attend=partial(attention.attend, instructions),
        attend_whole=partial(attention.attend_whole, instructions),
        weighted_sum=partial(pointwise.weighted_sum, instructions),
        convolve=partial(recurrence.convolve, instructions),
        delta_rule=partial(recurrence.delta_rule, instructions),
        gathers_pages=False,
        replayable=True,
    )
