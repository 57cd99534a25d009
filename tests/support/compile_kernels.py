"""Builds every kernel of the tree for two generations of GPU, which needs none to be present."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from deadreckon.search import triton_kernels as kernels
from deadreckon.search.tree import GUMBEL, PUCT_MIN_MAX, PUCT_SIBLINGS

TYPES = {"status": "*i32", "parents": "*i64", "actions": "*i64", "legal": "*u8"}
TYPES |= dict.fromkeys(["done", "N", "A"], "i32") | dict.fromkeys(["RULE", "WIDTH"], "constexpr")
BUILDS = [
    (kernels.plant, {"WIDTH": 2}),
    (kernels.finish_gumbel, {"WIDTH": 8}),
    (kernels.advance, {"RULE": PUCT_SIBLINGS, "WIDTH": 2}),
    (kernels.advance, {"RULE": PUCT_MIN_MAX, "WIDTH": 128}),
    (kernels.advance, {"RULE": GUMBEL, "WIDTH": 32}),
]

for kernel, constants in BUILDS:
    types = TYPES | ({"schedule": "*i32"} if constants.get("RULE") == GUMBEL else {})
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    for capability in (80, 90):
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
        built = triton.compile(
            source, target=target, options={"num_warps": 1, "enable_fp_fusion": False}
        )
        print(kernel.__name__, capability, len(built.asm["cubin"]))
