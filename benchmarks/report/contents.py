"""The page's tables: what each says, and which rows it shows. No figure stands here, so none can go stale."""

from benchmarks import (
    attention,
    attention_training,
    autocast,
    bridge,
    cache,
    checkpoint,
    convergence,
    decode,
    decoder,
    experts,
    generate,
    matmul,
    memory_bound,
    packed,
    padding,
    rotated,
    shapes,
    step,
    trained_experts,
    training,
    waiting,
)
from benchmarks.peers import race as peers
from benchmarks.report.tables import Line, Table

WHOLE_MODELS = [
    Table(
        "Generating in JAX",
        """`jaxq.models.generate` on models of these shapes, with random weights and a bf16 cache, against the same
        decoder with bf16 weights. The head stays in bf16, and so does gpt-oss's attention. The speed is that of 128 new
        tokens after a prompt of 1024, over all sequences. The long prompt is read as one chunk. No serving engine has
        been raced on a whole model.""",
        Line("{}, one sequence", decoder.FP4, decoder.FP8, tokens=1),
        Line("{}, 32 sequences", decoder.BATCH, tokens=32),
        Line("{}, a prompt of 8192", decoder.PROMPT, tokens=8192),
    ),
    Table(
        "Generating in transformers",
        """One sequence after a prompt of 128 tokens, against the same transformers model in bf16. Plain `generate()`
        writes 32 tokens, with `fp8_row` on activations too, and is bound by the host. The other rows replay a decoding
        step as a CUDA graph, over a static cache. The mixture has half of its layers, so that both sides fit, and its
        peer is the faster of torch's two ways to run experts.""",
        Line("{}, plain `generate()`", generate.TOKENS, tokens=1),
        Line("{}, in a graph", decode.NVFP4, decode.FP4, decode.FP8, decode.MIXTURE, tokens=1),
    ),
    Table(
        "A training step",
        """The forward and backward passes of two Llama-3-8B layers in JAX, against the same layers in bf16. They have
        bf16 weights, norms and cuDNN's causal attention, but no RoPE and no optimizer. Eight steps run in a row.""",
        Line("{}, under `autocast`", step.AUTOCAST),
        Line("{}, with fused casts", step.FUSED),
    ),
]

FASTEST_PEERS = [
    Table(
        "FP8 products",
        """Operands are already quantized, with one scale for each tensor or in blocks of 1x128 by 128x128. cuBLAS is
        called through `torch._scaled_mm`, and each peer is given its scales in its own layout. The training row is a
        layer's three products with their casts, under `torch.compile` for the peer. On Hopper, jaxq runs its Triton
        kernel only if you ask for it.""",
        Line("FP8 product, 512 to 8192 rows", matmul.ACCURATE),
        Line("FP8 product with `fast_accum`", matmul.FAST),
        Line("FP8 product, 16 and 64 rows", matmul.SKINNY),
        Line('FP8 product with `backend="triton"`', matmul.TRITON),
        Line("training a layer in `fp8`", training.COMPILED),
        Line("block FP8 product, 4096 rows", packed.BLOCKS),
        Line("block FP8 product, 4096 rows", peers.BLOCKS_MANY),
        Line("block FP8 product, 64 and 128 rows", peers.BLOCKS_FEW),
        Line("block FP8 product, grouped", peers.GROUPED),
    ),
    Table(
        "4-bit weights",
        """Activations are bf16. The products have Llama-3-8B's weights. The expert layer is gpt-oss-20b's, from
        unsorted tokens to their weighted sums, against whichever of Marlin and triton_kernels is the faster.""",
        Line("NVFP4 product, 1, 16 and 256 rows", peers.NVFP4_OTHER),
        Line("NVFP4 product, 32 and 64 rows", peers.NVFP4_SOME),
        Line("MXFP4 expert layer, {}", peers.EXPERTS),
    ),
    Table(
        "Training experts",
        """Both passes of an expert layer, from unsorted tokens and bf16 weights to every gradient. The peer is a bf16
        layer on `torch._grouped_mm` under `torch.compile`, which permutes rows by a gather in both passes.""",
        Line("training in bf16: {}", trained_experts.BF16),
        Line("training in `fp8_block`: {}", trained_experts.SMALL, trained_experts.LARGE),
        Line("training in `fp8_row`: {}", trained_experts.BY_ROW),
    ),
    Table(
        "Attention",
        """cuDNN is called through JAX, and shapes are sequences x tokens. jaxq's time includes rounding q, k and v,
        except for the kernel alone, where both sides are given FP8 operands. Decoding is one token's attention over
        1024 to 32,768 others, which cuDNN reads in bf16.""",
        Line("attention in {}", attention.FP8, attention.TRAINING, attention.OTHERS),
        Line("FP8 attention, the kernel alone", attention.KERNEL),
        Line("decoding over an FP8 cache", cache.FP8),
        Line("decoding over an NVFP4 cache", cache.NVFP4),
        Line("decoding over either, at other models' shapes", cache.OTHERS),
        Line("decoding over a bf16 cache", cache.BF16),
    ),
]

LAYERS = [
    Table(
        "Packed weights",
        """`linear` on a packed weight, against torch's product with the same weight in 16 bits. Activations have 16
        bits unless a row says otherwise, and then the time includes their cast. A drawn shape is a projection of a
        public model, with a random format and 1 to 8192 rows; set `SEED` to draw others.""",
        Line("FP8 weights, 1 and 16 rows", packed.FP8_FEW),
        Line("FP4 weights, 1 and 16 rows", shapes.ONE_OR_16),
        Line("FP4 weights, 32 and 64 rows", shapes.SOME),
        Line("FP8 and FP4 weights, 64 and 256 rows", packed.BETWEEN),
        Line("FP8 and FP4 weights, 4096 rows", packed.PREFILL),
        Line("MXFP4 weights by FP8 activations, 4096 rows", shapes.MXFP4_BY_FP8),
        Line("NVFP4 weights by FP8 activations, 4096 rows", shapes.NVFP4_BY_FP8),
        Line("packed weights of 8M values or more, at drawn shapes", shapes.LARGE),
        Line("smaller packed weights, some by FP8 activations", shapes.SMALL),
        Line("a packed product's gradient in x, 4096 rows", shapes.GRADIENT),
        Line("a Llama-3-8B layer's products in NVFP4, 1 row", shapes.LAYER),
        Line("`batched_linear` in FP8, 2 and 8 rows", packed.TWIN_2, packed.TWIN_4),
    ),
    Table(
        "Experts, rotated layers and training",
        """The expert layers are DeepSeek V4.1's and gpt-oss's, against a bf16 layer on `torch._grouped_mm`. A rotated
        layer includes its RMSNorm, and its peer is both steps under `torch.compile`. Training is one large layer's
        three products, with their casts.""",
        Line("MXFP4 experts, 1 to 32 tokens", experts.FEW),
        Line("MXFP4 experts, 8192 tokens", experts.MANY),
        Line("block FP8 experts and activations, 8192 tokens", experts.FP8),
        Line("`markov_logits`, 1 to 16 rows", experts.MARKOV),
        Line("rotated layer, 1 to 16 rows", rotated.FEW),
        Line("rotated layer, 64 to 4096 rows", rotated.BETWEEN, rotated.MANY),
        *(Line(f"training a layer in `{recipe}`", group) for recipe, group in training.GROUPS.items()),
    ),
]

OVERHEADS = [
    Table(
        "Quantizers",
        """Each takes 16384x4096 in bf16, and `rmsquant` has 4096 rows or more. The yardstick is the time in which a 1
        GiB copy moves as many bytes, so 1 is the limit. A format with a scale for the whole tensor must read its input
        twice: the first row allows for that, and the second does not.""",
        Line(
            "every format's `quantize` and `fake_quantize`, and the fused ones", memory_bound.QUANTIZERS, has_peer=False
        ),
        Line("those that read twice, against one read", memory_bound.READ_ONCE, has_peer=False),
        Line(
            "`rmsquant`, 576 to 16,384 wide", memory_bound.RMSQUANT_MANY, memory_bound.RMSQUANT_WIDTHS, has_peer=False
        ),
    ),
    Table(
        "jaxq against itself",
        """What a format or a convenience costs. The torch bridge pads 4224 rows to its bucket of 6144. The step at a
        new length is that of four Llama-3-8B layers and the head in torch, with FlashAttention, after a warm-up.""",
        Line("INT4 weights, 1 to 4096 rows", shapes.INT4, has_peer=False),
        Line("FP6 weights, 1 to 4096 rows", shapes.FP6, has_peer=False),
        Line("`autocast` of two Llama-3-8B layers", autocast.GROUP, has_peer=False),
        Line("training experts, with half of the slots on two", trained_experts.UNEVEN, has_peer=False),
        Line("torch: an op in a CUDA graph", bridge.REPLAY, has_peer=False),
        Line("torch: an op on padded rows", padding.PADDED, has_peer=False),
        Line("torch: a training step at a new length", waiting.NEW_LENGTH, has_peer=False),
    ),
    Table(
        "Host time in torch",
        """Warm calls on 16 rows or fewer, in bursts of 200 without synchronizing. `torch.add` does other work, and
        stands here as the least that a call can cost.""",
        Line("host time of a packed layer, {}", bridge.LAYER_HOST),
        Line("host time of an op", bridge.HOST, bridge.OTHER_HOST, has_peer=False),
    ),
    Table(
        "Waiting in torch",
        """On a model shaped like Llama-3-8B. The warm-up compiles for every number of rows up to 8192, and a second
        process finds the result on disk. GPTQ takes 16,384 tokens.""",
        Line("`warm_up` in {}", generate.WARM_UP),
        Line("`warm_up` in a second process", generate.WARM_UP_AGAIN),
        Line("a prompt of a new length, beyond bf16's time", generate.NEW_LENGTH),
        Line("GPTQ, {}", waiting.CALIBRATION),
        unit="seconds",
        digits=1,
    ),
    Table(
        "Loading checkpoints",
        """`jaxq.load` of bf16, FP8 and NVFP4 files in the page cache, against safetensors' `load_file` in torch. With
        `mmap=True` the time includes touching every page, and the file is aligned as `jaxq.save` aligns it. On the CPU
        the peer's time varies threefold, by whether its allocator has pages to reuse.""",
        Line("loading a checkpoint to the GPU", checkpoint.UPLOADING),
        Line("loading a checkpoint to the CPU", checkpoint.COPYING),
        Line("loading a checkpoint to the CPU with `mmap=True`", checkpoint.LOADING),
    ),
    Table(
        "Memory for checkpoints",
        """The largest resident size of a fresh process, imports included, over checkpoints of 134 MB to 1.3 GB whose
        tensors are 2048x4096 in bf16.""",
        Line("`jaxq convert --format fp8_row`", checkpoint.CONVERTING),
        Line("reading one tensor at a time", checkpoint.READING),
        unit="MB",
    ),
]

_SIZE = convergence.SIZE
TRAINING_LOSS = [
    Table(
        "Held-out loss",
        f"""A transformer of {_SIZE.layers} layers and width {_SIZE.width} learns the bytes of Python's language
        reference, of which a tenth is held out. Each recipe runs once, for {_SIZE.steps} steps of
        {_SIZE.batch * _SIZE.context} bytes, from the same weights and on the same batches. [A chart](training.png)
        shows the training loss.""",
        Line("{}", convergence.LOSSES),
        unit="nats a byte",
        digits=3,
    ),
    Table(
        "With experts, or 4-bit attention",
        f"""The mixture is that model with eight experts in place of each MLP, of which a token takes two. For attention
        it has heads of 64 and rotary embeddings, takes {attention_training.SIZE.steps} steps, and shows the mean of
        three seeds.""",
        Line("a mixture in {}", convergence.MIXTURE_LOSSES),
        Line("attention: {}", attention_training.LOSSES),
        unit="nats a byte",
        digits=3,
    ),
]
