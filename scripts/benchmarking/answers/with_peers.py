"""TRL's `GRPOTrainer` without vLLM, and transformers' batched `generate`, both tuned."""

from pathlib import Path
from typing import Any

import datasets
import pyarrow
import torch
import transformers
import trl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from benchmarking.answers.work import STOP, AnswerWork, reward
from benchmarking.stopwatch import Stopwatch

# By its name, continuous batching builds no masks for it.
_ATTENTION = "paged|flash_by_torch"


def grpo(work: AnswerWork, folder: Path, stopwatch: Stopwatch, batches_continuously: bool = False) -> None:
    on_gpu, answers, lengths = torch.cuda.is_available(), work.prompts_per_step * work.samples, list[int]()

    def counted(completion_ids: list[list[int]], **unused: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return reward(completion_ids)

    class TimeSteps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            stopwatch.step_ended(sum(lengths))

    arguments = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=stopwatch.timed_steps,
        num_generations=work.samples,
        max_completion_length=work.longest,
        per_device_train_batch_size=answers // 8,
        gradient_accumulation_steps=8,
        gradient_checkpointing=False,
        use_transformers_continuous_batching=batches_continuously,
        transformers_continuous_batching_config={
            "use_cuda_graph": on_gpu,
            "max_memory_percent": 0.3 if on_gpu else 0.01,
        },
        bf16=on_gpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": " ".join(map(str, ids))} for ids in work.prompts(stopwatch.timed_steps * work.prompts_per_step)]
    dataset = datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="benchmark")
    given = {"processing_class": work.tokenizer(), "callbacks": [TimeSteps()]}
    trl.GRPOTrainer(_model(work), counted, arguments, dataset, **given).train()


def evaluate(work: AnswerWork, folder: Path, stopwatch: Stopwatch, batches: int = 1) -> None:
    model = _model(work).eval()
    model = model.bfloat16() if model.device.type == "cuda" else model
    prompts, tokens = torch.tensor(work.prompts(work.task_rows), device=model.device), 0
    settings = {"do_sample": False, "eos_token_id": STOP, "pad_token_id": 0}
    model.generate(prompts[:8], max_new_tokens=2, **settings)
    stopwatch.step_ended(0)
    for batch in prompts.tensor_split(batches):
        answers = model.generate(batch, max_new_tokens=work.longest, **settings)[:, work.prompt_length :]
        tokens += int(((answers == STOP).cumsum(1) == 0).sum()) + len(batch)
    stopwatch.step_ended(tokens)


def _model(work: AnswerWork) -> Any:
    transformers.AttentionInterface.register(_ATTENTION, _flash_attention)
    model = work.model.model()
    model.config._attn_implementation = _ATTENTION
    if torch.cuda.is_available():
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    work.end_answers(model)
    return model


def _flash_attention(module: Any, query: Any, key: Any, value: Any, mask: None, **given: Any) -> Any:
    """torch's, for a fair race where the flash-attn package is absent. Prompts of one length need no mask."""
    dtype = torch.bfloat16 if query.is_cuda else query.dtype
    query, key, value = (states.to(dtype) for states in (query, key, value))
    if "read_index" in given:
        key, value = given["cache"].update(key, value, module.layer_idx, given["read_index"], given["write_index"])
        edges, longest = (
            own["full_attention"] if isinstance(own, dict) else own
            for own in (given["cu_seq_lens_k"], given["max_seqlen_k"])
        )
        inputs = query[0].transpose(0, 1).contiguous(), key.contiguous(), value.contiguous()
        sizes = given["cu_seq_lens_q"].int(), edges.int(), given["max_seqlen_q"], longest
        output: Any = varlen_attn(*inputs, *sizes, scale=given["scaling"], window_size=(-1, 0))
        # The rows that pad a CUDA graph are left as they were in memory.
        return output.nan_to_num(0, 0, 0), None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=query.shape[2] > 1, scale=given["scaling"], enable_gqa=True
        )
    return output.transpose(1, 2), None
