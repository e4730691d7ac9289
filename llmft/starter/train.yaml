# Run from this folder: llmft train train.yaml
# Any key can be overridden: llmft train train.yaml optimizer.lr=5e-5 save_folder=runs/second
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a local folder

# The sample rows are generated cafe orders. Yours can be JSONL, JSON, CSV or Parquet; `llmft inspect train.yaml` shows them.
train_loader:
  dataset:
    path: data/train.jsonl
eval_loader:
  dataset:
    path: data/eval.jsonl
eval_first: true
samples: {prompts: 2}  # answers before and after training, for `llmft report`

max_duration: 1ep
global_train_batch_size: 8  # examples a step, on any number of ranks
optimizer:
  lr: 1.0e-4  # high, for so few steps; 1e-5 to 5e-5 suits longer runs and larger models
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/first
