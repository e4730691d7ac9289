# Qwen3.5 2B, a hybrid, with all of its text model's weights. The export keeps the vision tower as it is.
model:
  pretrained_model_name_or_path: Qwen/Qwen3.5-2B

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 2ep
global_train_batch_size: 8
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer:
  lr: 2.0e-5

save_folder: runs/qwen3.5
