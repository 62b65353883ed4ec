"""One module for each `quant_method`.

`entries(tensors, settings)` finds the quantized weights among stored tensors. `settings` is the config's
`quantization_config`, or empty if there is none. A dialect that can be written also has `objection`, `stored` and
`describe`.
"""

from typing import Any

from jaxq.checkpoint.dialects import block_fp8, compressed_tensors, gpt_oss, modelopt

# Without a config they are all tried, in this order.
READERS: dict[str, Any] = {
    "modelopt": modelopt,
    "compressed-tensors": compressed_tensors,
    "fp8": block_fp8,
    "mxfp4": gpt_oss,
}
WRITERS: dict[str, Any] = {"compressed-tensors": compressed_tensors, "fp8": block_fp8}
