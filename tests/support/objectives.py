"""Each objective's definition in plain transformers, one sequence at a time. It uses nothing of llmft."""

import random
import statistics

import torch
from torch.nn import functional

WORDS = ["say", "hello", "please", "ab", "answer"]


def pairs(count=15, seed=0):
    """Some answers start alike."""
    rng = random.Random(seed)

    def text(least=1):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, 8)))

    starts = (rng.choice(["", "hello "]) for _ in range(count))
    return [{"prompt": text(4), "chosen": f"{start}{text()}.", "rejected": f"{start}{text()}!"} for start in starts]


def labelled(count=15, seed=0):
    return [
        {"prompt": row["prompt"], "response": row["chosen"], "label": number % 3 > 0}
        for number, row in enumerate(pairs(count, seed))
    ]


def ids_of(tokenizer, prompt, answer):
    """The prompt's, and the answer's with its stop token."""
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    before, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (asked, f"{asked}{answer}<|im_end|>"))
    return before, ids[len(before) :]


def logits_of(model, prompt, answer):
    return model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def logps(model, sequences):
    sums = [
        -functional.cross_entropy(logits_of(model, *ids).double(), torch.tensor(ids[1]), reduction="sum")
        for ids in sequences
    ]
    return torch.stack(sums)


def pair_terms(
    model, reference, tokenizer, rows, name, beta=None, loss="sigmoid", label_smoothing=0, sft_weight=0, margin=0.5
):
    sides = [[ids_of(tokenizer, row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected")]
    logp = torch.stack([logps(model, side) for side in sides])
    length = torch.tensor([[len(answer) for _, answer in side] for side in sides])
    beta = beta or (2.0 if name == "simpo" else 0.1)
    if name == "dpo":
        ratio = logp - torch.stack([logps(reference, side) for side in sides]).detach()
        rewards, delta, short = beta * ratio, ratio[0] - ratio[1], ratio[0] / length[0] - ratio[1] / length[1]
        right, wrong = -functional.logsigmoid(beta * delta), -functional.logsigmoid(-beta * delta)
        losses = {
            "sigmoid": right,
            "hinge": (1 - beta * delta).clamp(min=0),
            "ipo": (short - 0.5 / beta).square(),
            "robust": ((1 - label_smoothing) * right - label_smoothing * wrong) / (1 - 2 * label_smoothing),
            "sigmoid_norm": -functional.logsigmoid(beta * short),
            "apo_zero": 1 - rewards[0].sigmoid() + rewards[1].sigmoid(),
        }[loss]
    elif name == "simpo":
        rewards = beta * logp / length
        losses = -functional.logsigmoid(rewards[0] - rewards[1] - margin)
    else:
        rewards, chance, sft_weight = beta * logp / length, (logp / length).exp(), 1
        odds = chance / (1 - chance)
        losses = -beta * functional.logsigmoid((odds[0] / odds[1]).log())
    terms = {"loss": losses.mean() - sft_weight * logp[0].sum() / length[0].sum(), **_compared(*rewards)}
    return terms | {"logp_chosen": logp[0].mean(), "logp_rejected": logp[1].mean()}


def _compared(chosen, rejected):
    margins = chosen - rejected
    terms = {"reward_chosen": chosen.mean(), "reward_rejected": rejected.mean(), "reward_margin": margins.mean()}
    # Where the model is its reference, rounding decides that.
    return terms | ({"reward_accuracy": (margins > 0).double().mean()} if margins.abs().min() > 1e-5 else {})


def kto_terms(model, reference, tokenizer, rows, name, beta=0.1, desirable_weight=1, undesirable_weight=1):
    own = [ids_of(tokenizer, row["prompt"], row["response"]) for row in rows]
    mismatched = [(prompt, own[number - 1][1]) for number, (prompt, _) in enumerate(own)]
    ratio, other = (logps(model, each) - logps(reference, each).detach() for each in (own, mismatched))
    baseline, is_good = other.mean().detach().clamp(min=0), torch.tensor([row["label"] for row in rows])
    good = desirable_weight * (1 - (beta * (ratio[is_good] - baseline)).sigmoid())
    bad = undesirable_weight * (1 - (beta * (baseline - ratio[~is_good])).sigmoid())
    rewards = {"reward_chosen": beta * ratio[is_good], "reward_rejected": beta * ratio[~is_good]}
    terms = {"loss": torch.cat([good, bad]).mean(), "kl": baseline}
    return terms | {name: values.mean() for name, values in rewards.items() if len(values)}


def distill_terms(model, other, tokenizer, rows, name, beta=0, temperature=1, sft_weight=0, **unused):
    sequences = [ids_of(tokenizer, row["prompt"], row["response"]) for row in rows]
    logits, theirs = (torch.cat([logits_of(each, *ids) for ids in sequences]).double() for each in (model, other))
    width = min(logits.shape[1], theirs.shape[1])
    student, taught = (
        torch.distributions.Categorical(logits=each[:, :width] / temperature) for each in (logits, theirs.detach())
    )
    mixture = torch.distributions.Categorical(probs=beta * taught.probs + (1 - beta) * student.probs)
    kl = torch.distributions.kl_divergence
    mixed = beta * kl(taught, mixture) + (1 - beta) * kl(student, mixture)
    losses = {0: kl(taught, student), 1: kl(student, taught)}.get(beta, mixed)
    labels = torch.tensor([token for _, answer in sequences for token in answer])
    return {"loss": losses.mean() + sft_weight * functional.cross_entropy(logits, labels)}


def chat_text(tokenizer, prompt, answer):
    if not tokenizer.chat_template:
        return f"{prompt}\n{answer}{tokenizer.eos_token}"
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return tokenizer.apply_chat_template(chat, tokenize=False)


def reward_terms(model, unused, tokenizer, rows, name, center=0):
    def score(row, side):
        text, is_plain = chat_text(tokenizer, row["prompt"], row[side]), not tokenizer.chat_template
        return model(
            **tokenizer(text, add_special_tokens=is_plain, return_tensors="pt", return_token_type_ids=False)
        ).logits[0, 0]

    chosen, rejected = (torch.stack([score(row, side) for row in rows]) for side in ("chosen", "rejected"))
    margins = torch.tensor([row.get("margin", 0) for row in rows])
    loss = -functional.logsigmoid(chosen - rejected - margins).mean() + center * (chosen + rejected).square().mean()
    return {"loss": loss, **_compared(chosen, rejected)}


def classify_terms(model, unused, tokenizer, rows, name, **settings):
    """With transformers' own loss."""
    numbers, problem = model.config.label2id, model.config.problem_type
    losses, outcomes = [], []
    for row in rows:
        if problem == "multi_label_classification":
            label = [float(name in row["label"]) for name in sorted(numbers, key=numbers.get)]
        else:
            label = row["label"] if problem == "regression" else numbers[str(row["label"])]
        outputs = model(
            **tokenizer(row["text"], row.get("text_pair"), return_tensors="pt"), labels=torch.tensor([label])
        )
        losses.append(outputs.loss)
        if isinstance(label, list):
            outcomes.append(
                ({numbers[each] for each in row["label"]}, set((outputs.logits[0] > 0).nonzero()[:, 0].tolist()))
            )
        else:
            outcomes.append(({label}, {int(outputs.logits.argmax())}))
    terms = {"loss": torch.stack(losses).mean()}
    if problem == "regression":
        return terms
    scores = []
    for number in set().union(*(wanted | given for wanted, given in outcomes)):
        hits = sum(number in wanted & given for wanted, given in outcomes)
        scores.append(2 * hits / (2 * hits + sum(number in wanted ^ given for wanted, given in outcomes)))
    terms["accuracy"] = torch.tensor(statistics.fmean(wanted == given for wanted, given in outcomes))
    return terms | ({} if torch.is_grad_enabled() else {"f1": torch.tensor(statistics.fmean(scores))})


TERMS = dict.fromkeys(["dpo", "orpo", "simpo"], pair_terms)
TERMS |= {"kto": kto_terms, "distill": distill_terms, "reward": reward_terms, "classify": classify_terms}
