# ORPO: supervised training on `chosen` and a preference over `rejected` in one run, with no reference.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: orpo
  beta: 0.1  # the weight of the preference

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

save_folder: runs/orpo
