"""The independent reference: plain transformers, one example at a time. It uses nothing of llmft."""

import statistics

import torch
import transformers


def load_plain(folder, auto_class=transformers.AutoModelForCausalLM):
    # Eager, because transformers' SDPA leaves out attention soft caps.
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def plain_loss(model, rows, token_losses=cross_entropy):
    """The mean over all the rows' targets, and how many there are."""
    losses = []
    for row in rows:
        input_ids = torch.tensor([row["input_ids"]])
        # Without a mask, Moshi's eager attention is not causal.
        logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        losses.append(token_losses(logits[labels != -100], labels[labels != -100]))
    losses = torch.cat(losses)
    return losses.mean(), len(losses)


def unshifted_loss(model, rows, token_losses=cross_entropy):
    """For encoder-decoder and masked models, with transformers' own handling of the labels."""
    losses = []
    for row in rows:
        labels = torch.tensor(row["labels"])
        logits = model(input_ids=torch.tensor([row["input_ids"]]), labels=labels.unsqueeze(0)).logits[0]
        losses.append(token_losses(logits[labels != -100], labels[labels != -100]))
    losses = torch.cat(losses)
    return losses.mean(), len(losses)


def plain_steps(model, batches, optimizer, clip=None, token_losses=cross_entropy, loss_of=plain_loss):
    """For each step, the loss and the gradients before clipping."""
    steps = []
    for rows in batches:
        optimizer.zero_grad()
        loss, targets = loss_of(model, rows, token_losses)
        loss.backward()
        gradients = {
            name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()
        }
        steps.append(
            {
                "loss": loss.item(),
                "target_tokens": targets,
                "gradients": gradients,
                "grad_norm": norm(gradients.values()),
            }
        )
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return steps


def norm(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors]).norm().item()


def relative_distance(actual, expected):
    """Between two dicts of tensors, as a share of the expected ones' global norm."""
    assert actual.keys() == expected.keys()
    return norm(actual[name] - expected[name] for name in expected) / norm(expected.values())


def nf4_rounded(weight):
    """Each run of 64 values in a row, at the nearest of the levels that the QLoRA paper defines."""
    normal, last = statistics.NormalDist(), 1 - (1 / 30 + 1 / 32) / 2
    sides = (-1, 7), (1, 8)
    quantiles = [
        sign * normal.inv_cdf(0.5 + (last - 0.5) * i / count) for sign, count in sides for i in range(count + 1)
    ]
    levels = torch.tensor(quantiles) / max(quantiles)
    blocks = []
    for block in weight.split(64, dim=1):
        scale = block.abs().amax(1, keepdim=True)
        blocks.append(levels[((block / scale).unsqueeze(-1) - levels).abs().argmin(-1)] * scale)
    return torch.cat(blocks, dim=1)


@torch.no_grad()
def likeliest_tokens(model, prompt, count, stops):
    """Up to `count`, without a cache and without the stop token."""
    tokens = []
    while len(tokens) < count:
        if model.config.is_encoder_decoder:
            so_far = torch.tensor([[model.config.decoder_start_token_id, *tokens]])
            logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=so_far).logits
        else:
            logits = model(input_ids=torch.tensor([prompt + tokens])).logits
        if (token := int(logits[0, -1].argmax())) in stops:
            break
        tokens.append(token)
    return tokens
