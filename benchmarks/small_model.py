"""A small transformer that learns to predict the bytes of Python's language reference, in Flax NNX."""

import dataclasses
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxq


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    context: int
    batch: int
    steps: int


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)

        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(normed(x)).astype(jnp.float32).reshape(*x.shape[:2], -1, 32), 3, 2)
        # Heads look back over different distances, in place of position embeddings.
        positions = np.arange(x.shape[1], dtype=np.float32)
        slopes = np.exp2(-np.arange(q.shape[2], dtype=np.float32))
        bias = np.multiply.outer(slopes, np.subtract.outer(positions, positions).T)[None]
        x += self.out(jax.nn.dot_product_attention(q, k, v, bias, is_causal=True).reshape(x.shape)).astype(x.dtype)
        return x + self.down(jax.nn.gelu(self.up(normed(x)))).astype(x.dtype)


class Transformer(nnx.Module):
    def __init__(self, size: Size) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(256, size.width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(size.width, rngs) for _ in range(size.layers)))
        self.lm_head = nnx.Linear(size.width, 256, rngs=rngs)

    def loss(self, text: jax.Array) -> jax.Array:
        logits = self.lm_head(normed(self.blocks(self.embed(text[:, :-1]))))
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def train(size: Size, recipe: str | jaxq.training.Recipe | None) -> tuple[Transformer, list[float]]:
    """The model and each step's loss. Every recipe starts from the same weights and sees the same batches."""
    model = Transformer(size)
    if recipe is not None:
        jaxq.nnx.train_model(model, recipe)
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, size.steps // 10, size.steps)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate)), wrt=nnx.Param)
    for each in (model, optimizer):  # Or with delayed scaling, the step would compile twice.
        nnx.update(each, jax.device_put(nnx.state(each, nnx.Variable), jax.devices()[0]))

    @nnx.jit
    def step(model: Transformer, optimizer: nnx.Optimizer[Transformer], text: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(Transformer.loss)(model, text)
        optimizer.update(model, gradients)
        jaxq.nnx.advance(model)
        return loss

    passages, random = passages_for(size)[0], np.random.default_rng(0)
    losses = [step(model, optimizer, jnp.asarray(random.choice(passages, size.batch))) for _ in range(size.steps)]
    return model, [float(loss) for loss in losses]


def held_out_loss(model: Transformer, size: Size) -> float:
    passages, loss = passages_for(size)[1], nnx.jit(Transformer.loss)
    batches = passages[: len(passages) // size.batch * size.batch].reshape(-1, size.batch, size.context + 1)
    return float(np.mean([loss(model, batch) for batch in batches[:16]]))


def passages_for(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """To train on, and a tenth that is held out. Topics quote each other, so a paragraph counts once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    text, length = np.frombuffer("\n".join(paragraphs).encode(), np.uint8).astype(np.int32), size.context + 1
    passages = text[: len(text) // length * length].reshape(-1, length)
    return np.delete(passages, np.s_[::10], 0), passages[::10]


def normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
