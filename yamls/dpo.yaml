# Direct preference optimisation: the model learns to prefer `chosen` to `rejected`, and stays near its start.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # usually the export of a supervised run
objective:
  name: dpo
  beta: 0.1  # higher stays nearer to the reference
  loss: sigmoid  # ipo and sigmoid_norm do not favour long answers; robust suits noisy pairs
  sft_weight: 0  # above 0 keeps the chosen answers likely

train_loader:
  dataset:
    path: llmft/starter/pairs/train.jsonl  # generated pairs of tickets; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/pairs/eval.jsonl
eval_first: true

max_duration: 1ep
global_train_batch_size: 8  # pairs a step, on any number of ranks
optimizer:
  lr: 1.0e-6
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/dpo
