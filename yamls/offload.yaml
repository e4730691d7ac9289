# All weights of OPT-6.7B on one 24 GiB GPU, with about 70 GiB of host memory.
model:
  pretrained_model_name_or_path: facebook/opt-6.7b

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 2ep
global_train_batch_size: 32  # every step moves all state to the GPU and back, so large steps are faster
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer:
  name: adamw_8bit  # adamw needs about 37 GiB more of the host
  lr: 1.0e-5

fsdp_config:
  offload: cpu  # weights, gradients and optimizer state stay on the host; the result is the same

save_folder: runs/offload
