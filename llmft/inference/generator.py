"""`Generator`: the one decoding loop, for sample answers, tasks, `llmft generate` and training."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from composer.utils import model_eval_mode
from torch.distributed.fsdp import FSDPModule

from llmft.batches.request import Request
from llmft.data.pipeline import progress_bar
from llmft.hardware.device_memory import host_memory_a_rank, is_out_of_memory, tensor_limit
from llmft.inference.batching import Batching
from llmft.inference.checks import Decoding, choose_decoding
from llmft.inference.decoder import Decoder, decoder_start, padded
from llmft.inference.graphs import Graphs
from llmft.inference.model_settings import own_processors, stop_tokens_of, suit_batches
from llmft.inference.norms import find_norms, fused
from llmft.inference.sampling import draw
from llmft.inference.static_decoder import StaticDecoder
from llmft.inference.weights import at_hand, bytes_to_gather
from llmft.model.checks.probe import Probe
from llmft.model.forward.network import Network
from llmft.model.loading.architecture import length_limit
from llmft.parallel import ranks
from llmft.runtime import RunError, compat, explained, muted

_MOST_ROWS = {"cuda": 2048, "cpu": 128}
_IDLE = Request((0,), 1)


@dataclass(frozen=True)
class _Sampling:
    temperature: float
    is_plain: bool


class Generator:
    """Every rank makes one, and makes the same calls with requests of its own.

    Anything with `answer`, `stop_tokens` and `description` can stand in for it, such as the client of a server.
    """

    def __init__(
        self, network: Network, device: torch.device, stop_tokens: Collection[int] = (), spare: float = math.inf
    ):
        """`spare` is the most memory that it may take, if that is less than what is free."""
        self._network, self._device, self._spare, self._graphs = network, device, spare, Graphs(device)
        self.stop_tokens = sorted({*stop_tokens, *stop_tokens_of(network.model)})
        self.most_rows = _MOST_ROWS[device.type]
        self._is_whole = self._can_hold_the_weights()
        causes = AttributeError, LookupError, NotImplementedError, TypeError, ValueError
        fix = "name a model that transformers can generate with"
        with explained(f"model: {type(network.model).__name__} cannot generate", fix, causes), self._evaluating():
            probe = Probe(network, device, replace(network.paths, context=None))
            # Compiled blocks would be compiled again for a check's own attention.
            with torch.compiler.set_stance("force_eager"):
                self._norms = find_norms(network.model) if self._may_be_static() else {}
                self._decoding = choose_decoding(probe, self._decoders, self._may_be_static())
        gathering = (
            "" if self._is_whole or not self._is_sharded else "; each token gathers the weights, for lack of room"
        )
        self.description = self._decoding.description + gathering

    def answer(self, requests: Sequence[Request], temperature: float = 0, is_plain: bool = False) -> list[list[int]]:
        """Each answer has its stop token, unless it was cut off. At temperature 0 it is the likeliest tokens.

        If it `is_plain`, tokens come from the model's distribution alone, whatever its generation config says.
        """
        sampling, answers = _Sampling(temperature, is_plain), dict[int, list[int]]()
        self._is_whole = self._can_hold_the_weights()
        way = self._decoding if self._is_whole else replace(self._decoding, is_static=False)
        with self._evaluating(), self._decoders(way) as new_decoder, contextlib.ExitStack() as stack:
            waiting = self._batching(way, sampling, requests).batches(requests)
            if self._keeps_step:
                waiting += [[]] * (ranks.largest(len(waiting)) - len(waiting))
            bar = stack.enter_context(
                progress_bar("Answering", "prompts", total=len(requests), disable=ranks.rank() > 0)
            )
            while waiting:
                batch = waiting.pop()
                try:
                    found = self._decode(new_decoder(), [requests[at] for at in batch] or [_IDLE], sampling)
                    answers.update(zip(batch, found, strict=False))
                    bar.update(len(batch))
                except Exception as error:
                    if not is_out_of_memory(error) or self._keeps_step:
                        raise
                    waiting += self._halves(batch, requests)
        return [answers[number] for number in range(len(requests))]

    def _decode(self, decoder: Decoder, requests: list[Request], sampling: _Sampling) -> list[list[int]]:
        device, limits = self._device, [request.max_new_tokens for request in requests]
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(each.prompt for each in requests))}
        rows, seeds, ends, stops = (
            torch.tensor(values, dtype=torch.long, device=device)
            for values in (
                [numbers[each.prompt] for each in requests],
                [each.seed for each in requests],
                limits,
                self.stop_tokens,
            )
        )
        prompts = list(numbers)
        openings = [[decoder_start(self._network.model)]] * len(prompts) if self._network.kind.has_encoder else prompts
        opening = padded(openings, [each[0] for each in openings]).to(device)[rows]
        processors = self._processors(torch.tensor(prompts[-1], device=device), max(limits), sampling)
        texts, start = torch.nn.functional.pad(opening, (0, max(limits))), opening.shape[1]

        logits, going = decoder.start(prompts, rows, max(limits)), torch.arange(len(requests), device=device)
        has_stopped, cuts = torch.zeros_like(going, dtype=torch.bool), set(limits)
        for step in itertools.count():
            if processors:
                logits = processors(texts[going, : start + step], logits.float())
            elif sampling.temperature not in (0, 1):
                logits = logits.float() / sampling.temperature
            tokens = draw(logits, seeds[going], step) if sampling.temperature else logits.argmax(1)
            texts[going, start + step] = tokens
            has_stopped |= (tokens[:, None] == stops).any(1)
            if (step + 1) % decoder.steps_between_looks == 0 or step + 1 in cuts:
                kept = (~has_stopped & (ends[going] > step + 1)).nonzero().squeeze(1)
                if not len(kept):
                    break
                if len(kept) < len(going):
                    decoder.keep(kept)
                    going, has_stopped, tokens = going[kept], has_stopped[kept], tokens[kept]
            if self._keeps_step:
                ranks.largest(True)
            logits = decoder.step(tokens)
        while self._keeps_step and ranks.largest(False):
            decoder.idle()
        return [
            self._up_to_its_stop(text[:limit]) for text, limit in zip(texts[:, start:].tolist(), limits, strict=True)
        ]

    def _up_to_its_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: min((tokens.index(stop) + 1 for stop in self.stop_tokens if stop in tokens), default=None)]

    def _processors(self, prompt: torch.Tensor, new_tokens: int, sampling: _Sampling) -> Any:
        model = self._network.model
        if sampling.is_plain or not model.can_generate():
            return []
        self._network.use_attention(self._network.paths.padded_attention)
        return own_processors(model, prompt, new_tokens, self.stop_tokens, sampling.temperature)

    def _batching(self, way: Decoding, sampling: _Sampling, requests: Sequence[Request]) -> Batching:
        network, processors = self._network, self._processors(torch.zeros(1, device=self._device).long(), 2, sampling)
        are_alike = network.kind.has_encoder and len({request.max_new_tokens for request in requests}) == 1
        most_rows = self.most_rows if suit_batches(processors, are_alike) else 1
        limit = None if network.kind.has_encoder else length_limit(network.config, network.kind)[0]
        # Where the ranks keep step, none can try a batch again.
        room = self._room() * (0.4 if self._keeps_step else 0.85)
        return Batching(way, network.config.get_text_config(decoder=True), most_rows, room, limit or math.inf)

    def _halves(self, batch: list[int], requests: Sequence[Request]) -> list[list[int]]:
        if len(batch) == 1:
            request = requests[batch[0]]
            raise RunError(
                f"max_new_tokens: a prompt of {len(request.prompt):,} tokens and {request.max_new_tokens:,} more do "
                "not fit into memory; lower it, or add GPUs."
            ) from None
        self.most_rows = min(self.most_rows, half := (len(batch) + 1) // 2)
        return [batch[:half], batch[half:]]

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with torch.no_grad(), muted("transformers"), model_eval_mode(self._network):
            yield

    @contextlib.contextmanager
    def _decoders(self, way: Decoding) -> Iterator[Callable[[], Decoder]]:
        network, device = self._network, self._device
        # Only for a model that is known: some rescale their weights in place, and would do that to the copies.
        dtype = network.paths.compute_dtype if way.is_static else None
        norms = fused(self._norms if way.is_static else {}, network.paths.compute_dtype)
        with at_hand(network, dtype, self._is_whole), norms, network.generating(device):
            static = functools.partial(StaticDecoder, network, device, self._graphs)
            yield static if way.is_static else functools.partial(Decoder, network, device, way.caches)

    def _may_be_static(self) -> bool:
        return self._device.type == "cuda" and compat.HAS_VARLEN_ATTENTION and self._is_whole

    def _can_hold_the_weights(self) -> bool:
        needed = bytes_to_gather(self._network, self._network.paths.compute_dtype)
        return not ranks.largest(needed > 0.6 * self._room())

    def _room(self) -> float:
        if self._device.type == "cuda":
            return min(self._spare, tensor_limit(self._device) - torch.cuda.memory_allocated(self._device))
        return min(self._spare, host_memory_a_rank() / 2)

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self._network, FSDPModule)

    @property
    def _keeps_step(self) -> bool:
        """Whether each pass gathers weights, so that all ranks must make equally many."""
        return self._is_sharded and not self._is_whole and ranks.world_size() > 1
