"""A checkpoint, running as transformers' own model class in bounded memory."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from math import prod
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from repack.errors import CheckpointError, UnsupportedError
from repack.model.model import Model
from repack.runtime.binding import Binding
from repack.runtime.cpu import CpuDecoder
from repack.runtime.device import Compute, choose_dtype, describe_compute
from repack.runtime.gpu import GpuDecoder
from repack.runtime.library import build_skeleton, calling_library, quiet_library, read_config
from repack.runtime.padding import PaddedBatch
from repack.runtime.sources import DecodeContext, Unusable
from repack.runtime.streamed import Streamed

ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which plans anew for each length, and so for each generated token."""

_LAYER_NAME = re.compile(r".*?\.\d+(?=\.)")


class _DecoderFinishedError(Exception):
    """Stops a forward pass before the head, whose logits would not fit in memory."""


class Runtime:
    def __init__(
        self,
        model: Model,
        compute: Compute,
        may_keep: bool = True,
        unrounded: frozenset[str] = frozenset(),
    ) -> None:
        self.model, self.compute = model, compute
        self.config = read_config(model)
        is_latent = bool(getattr(self.config.get_text_config(), "kv_lora_rank", None))
        rounds_kv = model.method.kv_scheme is not None and not is_latent
        self.network = build_skeleton(self.config, compute.dtype, rounds_kv)

        self._context = DecodeContext(compute, unrounded)
        self.peaks = self._context.peaks
        self.layers: list[str] = []
        self.on_layer: Callable[[str, torch.Tensor], None] | None = None
        """Told each layer's name and output."""

        with self.running():
            binding = Binding(self.network, model, self._context)
            binding.bind()
            self._decoder = self._find_decoder()
            self._watch(binding.stored_names)
            self.vocabulary: int = self.network.get_input_embeddings().weight.shape[0]
        self._refuse_gaps()

        decoded_bytes = self._count_weights() * compute.dtype.itemsize
        self.keeps_weights = may_keep and decoded_bytes <= compute.resident_bytes
        self._context.keeps_weights = self.keeps_weights
        modules = [matrix.module for matrix in binding.products]
        self._context.decoder = (
            GpuDecoder(compute, modules) if compute.device.type == "cuda" else CpuDecoder(compute)
        )
        self._decoder_output: Any = None

    @property
    def longest_input(self) -> int | None:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return stated if type(stated) is int and stated > 1 else None

    @property
    def seconds_per_token(self) -> float:
        chosen = getattr(self.config.get_text_config(), "num_experts_per_tok", None)
        return 2 * self._count_weights(chosen) / self.compute.flops

    @contextmanager
    def running(self) -> Iterator[None]:
        with calling_library(f"transformers cannot run {self.model.label}"), sdpa_kernel(ATTENTION):
            yield

    def hidden_states(self, batch: PaddedBatch) -> torch.Tensor:
        """What the head would be given. All of the batch goes through one layer, then the next."""

        def stop(module: object, inputs: object, output: object) -> None:
            self._decoder_output = output
            raise _DecoderFinishedError

        self._context.batch = batch
        with self.running(), ExitStack() as stack:
            stack.callback(setattr, self._context, "batch", None)
            with self._decoder.register_forward_hook(stop), suppress(_DecoderFinishedError):
                self.network(input_ids=batch.ids, use_cache=False)
            hidden: torch.Tensor = self._decoder_output[0]
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model's own head, capping and scaling, on some rows of `hidden_states`."""
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.compute.device)
        with self.running():
            replayed = type(self._decoder_output)(last_hidden_state=hidden[None])
            vars(self._decoder)["forward"] = lambda *args, **kwargs: replayed
            try:
                logits: torch.Tensor = self.network(input_ids=ids, use_cache=False).logits[0]
            finally:
                del self._decoder.forward
        return logits

    def close(self) -> None:
        self._context.decoder.close()
        self._context.kept.clear()  # hooks make cycles, so these would outlive their use
        self._decoder_output = None

    def _count_weights(self, experts: object = None) -> int:
        """The weights that text is multiplied by, with no more than `experts` of each stack."""
        weights: int = prod(self.network.get_input_embeddings().weight.shape)  # as the head has
        for module in self._decoder.modules():
            for shape in (tensor.shape for tensor in module.parameters(recurse=False)):
                if len(shape) == 3 and type(experts) is int:
                    weights += min(experts, shape[0]) * prod(shape[1:])
                elif not isinstance(module, torch.nn.Embedding):
                    weights += prod(shape)
        return weights

    def _find_decoder(self) -> torch.nn.Module:
        """The innermost whole model that has the embeddings: all but the head and other towers."""
        embeddings = self.network.get_input_embeddings()
        models = (part for part in self.network.modules() if isinstance(part, PreTrainedModel))
        return [model for model in models if embeddings in model.modules()][-1]

    def _watch(self, stored_names: dict[torch.nn.Module, str]) -> None:
        """Matrices record their own peaks. This adds layers, norms, embeddings and the like."""
        lists = [part for part in self._decoder.modules() if isinstance(part, torch.nn.ModuleList)]
        for layer in max(lists, key=lambda part: len(list(part.modules())), default=()):
            names = (stored_names[part] for part in layer.modules() if part in stored_names)
            found = _LAYER_NAME.match(next(names, ""))
            self.layers.append(found[0] if found else f"layer {len(self.layers)}")
            layer.register_forward_hook(partial(self._see_layer, self.layers[-1]))
        for part, name in stored_names.items():
            if hasattr(part, "weight") and type(part) is not torch.nn.Linear:
                part.register_forward_hook(partial(self._see, name.rpartition(".")[0]))

    def _see(self, name: str, module: object, inputs: object, output: object) -> None:
        # A router's tuple may hold infinities on purpose, and its product is recorded already.
        if isinstance(output, torch.Tensor):
            self.peaks.see(name, output)

    def _see_layer(self, name: str, module: object, inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        self.peaks.see(name, hidden)
        if self.on_layer:
            self.on_layer(name, hidden)

    def _refuse_gaps(self) -> None:
        """Say now what the decoder lacks, not at the end of a long pass."""
        for tensor in self._decoder.parameters():
            source = tensor.source if isinstance(tensor, Streamed) else None
            if isinstance(source, Unusable) and not source.is_optional:
                raise source.error


@contextmanager
def open_runtime(
    model: Model,
    device: torch.device,
    served_in: str | None = None,
    unrounded: frozenset[str] = frozenset(),
) -> Iterator[Runtime]:
    """`served_in` is the dtype that the model is meant to run in, by default its config's."""
    require_runnable(model)
    weights = sum(prod(module.spec.shape) for module in model.modules.values() if module.spec)
    served_in = served_in or ("bfloat16" if model.dtype == "BF16" else None)
    compute = describe_compute(device, choose_dtype(device, served_in, weights))
    with quiet_library(), closing(Runtime(model, compute, unrounded=unrounded)) as runtime:
        yield runtime


def require_runnable(model: Model) -> None:
    if model.checkpoint.config_only or model.checkpoint.store.folder is None:
        raise UnsupportedError(f"{model.label}: there are no weights to run")
    if model.unknown_format:
        raise UnsupportedError(f"{model.label}: repack does not read {model.unknown_format}")
    for damage in (*model.config_errors, *model.checkpoint.unreadable.values()):
        raise CheckpointError(damage)
