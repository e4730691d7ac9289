# A small chat model learns to turn cafe orders into tickets. This is `make demo`; a laptop CPU is enough.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a local folder

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true
samples: {prompts: 2}  # answers before and after training, for `llmft report`

max_duration: 1ep
global_train_batch_size: 8  # examples a step, on any number of ranks
optimizer:
  lr: 1.0e-4
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

save_folder: runs/quickstart
