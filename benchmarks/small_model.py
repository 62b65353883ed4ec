"""A small transformer that learns to predict the bytes of Python's language reference, in Flax NNX."""

import dataclasses
import functools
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
    experts: int = 0  # Of which each token takes two, in place of a dense MLP.


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up, self.down = _linear(width, 4 * width, rngs), _linear(4 * width, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x)))


class Mixture(nnx.Module):
    """Without a recipe, plain JAX gives every token to every expert."""

    def __init__(self, width: int, experts: int, rngs: nnx.Rngs) -> None:
        def normal(*shape: int) -> nnx.Param[jax.Array]:
            return nnx.Param(jax.random.normal(rngs.params(), (*shape, width)) * width**-0.5)

        self.router = normal(experts)
        self.gate, self.up, self.down = (normal(experts, width) for _ in range(3))
        self.recipe: str | jaxq.training.Recipe | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        logits, ids = jax.lax.top_k(x @ self.router[...].T, 2)
        x, weights = x.astype(jnp.bfloat16), jax.nn.softmax(logits)
        stacks = self.gate[...], self.up[...], self.down[...]
        if self.recipe is not None:
            return jaxq.training.moe(x, *stacks, ids, weights, recipe=self.recipe)
        gate, up, down = (each.astype(x.dtype) for each in stacks)
        hidden = jax.nn.silu(jnp.einsum("bth,eih->btei", x, gate)) * jnp.einsum("bth,eih->btei", x, up)
        shares = (jax.nn.one_hot(ids, len(gate)) * weights[..., None]).sum(-2)
        return (jnp.einsum("btei,ehi->bteh", hidden, down) * shares[..., None]).sum(-2).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, width: int, experts: int, rngs: nnx.Rngs) -> None:
        self.qkv, self.out = _linear(width, 3 * width, rngs), _linear(width, width, rngs)
        self.mlp = Mixture(width, experts, rngs) if experts else Mlp(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(normed(x)).astype(jnp.float32).reshape(*x.shape[:2], -1, 32), 3, 2)
        # Heads look back over different distances, in place of position embeddings.
        positions = np.arange(x.shape[1], dtype=np.float32)
        slopes = np.exp2(-np.arange(q.shape[2], dtype=np.float32))
        bias = np.multiply.outer(slopes, np.subtract.outer(positions, positions).T)[None]
        x += self.out(jax.nn.dot_product_attention(q, k, v, bias, is_causal=True).reshape(x.shape)).astype(x.dtype)
        return x + self.mlp(normed(x)).astype(x.dtype)


class Transformer(nnx.Module):
    def __init__(self, size: Size, seed: int = 0) -> None:
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(256, size.width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(size.width, size.experts, rngs) for _ in range(size.layers)))
        self.lm_head = nnx.Linear(size.width, 256, rngs=rngs)

    def loss(self, text: jax.Array) -> jax.Array:
        logits = self.lm_head(normed(self.blocks(self.embed(text[:, :-1]))))
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def train(size: Size, recipe: str | jaxq.training.Recipe | None, seed: int = 0) -> tuple[Transformer, list[float]]:
    """The model and each step's loss. Every recipe starts from the same weights and sees the same batches."""
    model = Transformer(size, seed)
    if recipe is not None:
        jaxq.nnx.train_model(model, recipe)
    for _, module in nnx.iter_graph(model):
        if isinstance(module, Mixture):
            module.recipe = recipe
    optimizer = nnx.Optimizer(model, optimizer_for(size.steps), wrt=nnx.Param)
    for each in (model, optimizer):  # Or with delayed scaling, the step would compile twice.
        nnx.update(each, jax.device_put(nnx.state(each, nnx.Variable), jax.devices()[0]))
    passages, random = passages_for(size)[0], np.random.default_rng(seed)
    losses = [_step(model, optimizer, jnp.asarray(random.choice(passages, size.batch))) for _ in range(size.steps)]
    return model, [float(loss) for loss in losses]


def held_out_loss(model: Transformer, size: Size) -> float:
    passages = passages_for(size)[1]
    batches = passages[: len(passages) // size.batch * size.batch].reshape(-1, size.batch, size.context + 1)
    return float(np.mean([_loss(model, batch) for batch in batches[:16]]))


@nnx.jit
def _step(model: Transformer, optimizer: nnx.Optimizer[Transformer], text: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(Transformer.loss)(model, text)
    optimizer.update(model, gradients)
    jaxq.nnx.advance(model)
    return loss


_loss = nnx.jit(Transformer.loss)


@functools.cache  # Or each seed would compile its own step.
def optimizer_for(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


def passages_for(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """To train on, and a tenth that is held out. Topics quote each other, so a paragraph counts once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    text, length = np.frombuffer("\n".join(paragraphs).encode(), np.uint8).astype(np.int32), size.context + 1
    passages = text[: len(text) // length * length].reshape(-1, length)
    return np.delete(passages, np.s_[::10], 0), passages[::10]


def normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
