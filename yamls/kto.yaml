# KTO: like DPO, but each row has one answer, and a `label` that says whether it is good.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # usually the export of a supervised run
objective:
  name: kto
  beta: 0.1  # higher stays nearer to the reference
  undesirable_weight: 1  # raise it if bad answers are rare

train_loader:
  dataset:
    path: llmft/starter/verdicts/train.jsonl  # generated good and bad tickets; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/verdicts/eval.jsonl
eval_first: true

max_duration: 1ep
global_train_batch_size: 8  # rows a step, on any number of ranks
optimizer:
  lr: 1.0e-6
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/kto
