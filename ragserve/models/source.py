"""From a model's name to its tensors, the same for safetensors and for GGUF."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ragserve.device.base import Device
from ragserve.errors import ModelError
from ragserve.models import from_gguf, from_json
from ragserve.models.architecture import Architecture
from ragserve.models.chat import ChatFormat
from ragserve.models.config import HEAD
from ragserve.models.demands import model_shape
from ragserve.models.tensors import in_gguf, in_safetensors
from ragserve.models.vocabulary import gguf_vocabulary, read_vocabulary
from ragserve.placement.layout import ModelShape
from ragserve.records import Progress, Quantization
from ragserve.weights.converting import converted
from ragserve.weights.fetching import Checkpoint, open_checkpoint
from ragserve.weights.hub import cache_folder
from ragserve.weights.stored import StoredTensor, TensorSpec

log = logging.getLogger(__name__)

_SHARED_TOKENS = 0.99


@dataclass(frozen=True)
class ModelSource:
    """A model whose description is at hand. Its weights may not be. `stored` is the model before `quantize`."""

    checkpoint: Checkpoint
    stored: Architecture[TensorSpec]
    quantize: Quantization | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, max_context: int, quantize: Quantization | None, int8_kv: bool = False) -> Self:
        name, quantize = checkpoint.name, quantize or checkpoint.quantize
        if checkpoint.header:
            config = from_gguf.read_config(checkpoint.header, name)
            tensors: dict[str, TensorSpec] = {**in_gguf(config, checkpoint.header.tensors)}
        else:
            config, tensors = from_json.read_config(checkpoint.folder, name)
        stored = Architecture(config, tensors, min(max_context, config.max_positions), int8_kv)
        stored.check(name)
        if quantize and stored.conversions(quantize) == stored.conversions(None):
            log.warning("%s has no 16-bit weights that can be quantised, so quantize is ignored", name)
        return cls(checkpoint, stored, quantize)

    @cached_property
    def architecture(self) -> Architecture[TensorSpec]:
        """The model as it will run."""
        return self.stored.quantized(self.quantize)

    def shape(self, device: Device) -> ModelShape:
        return model_shape(self.architecture, self.architecture.precision(device), device.kernels)

    def load(self, progress: Progress) -> Architecture[StoredTensor]:
        """Downloads and converts the weights if it must. It reads none into memory."""
        config, tensors = self.stored.config, self.checkpoint.tensors(progress)
        if self.checkpoint.header:
            tensors = in_gguf(config, tensors)
        else:
            tensors = in_safetensors(config, HEAD not in self.stored.tensors, tensors)
        model = Architecture(config, tensors, self.stored.max_context, self.stored.int8_kv)
        model.check(self.checkpoint.name)
        if wanted := model.conversions(self.quantize):
            return replace(model, tensors=tensors | converted(wanted, cache_folder() / "quantized", progress))
        return model


def chat_format(checkpoint: Checkpoint) -> ChatFormat:
    if checkpoint.header:
        return ChatFormat(gguf_vocabulary(checkpoint.header.metadata, checkpoint.name))
    return ChatFormat(read_vocabulary(checkpoint.folder, checkpoint.name))


def open_draft(name: str, generator: ModelSource, chat: ChatFormat, progress: Progress) -> ModelSource:
    """Refuses a model whose token numbers mean other things. Models of one family may differ in a few markers."""
    draft = ModelSource.of(open_checkpoint(name, progress), generator.stored.max_context, None)
    ours, theirs = (own.backend.get_vocab() for own in (chat, chat_format(draft.checkpoint)))
    shared = sum(ours.get(token) == number for token, number in theirs.items())
    if shared < _SHARED_TOKENS * max(len(ours), len(theirs)):
        raise ModelError(
            f"the draft model {name} has another vocabulary than {generator.checkpoint.name}; "
            "choose a smaller model of the same family, or leave draft_model out"
        )
    return draft
