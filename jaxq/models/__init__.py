"""A decoder in plain JAX, on jaxq's ops: from a checkpoint's name to generated tokens."""

from jaxq.models.config import Config
from jaxq.models.decoder import Decoder
from jaxq.models.generation import generate, stream
from jaxq.models.loading import load

__all__ = ["Config", "Decoder", "generate", "load", "stream"]
