# All weights of OPT-6.7B on one 24 GiB GPU, with about 30 GiB of host memory and 75 GiB of disk.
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
global_train_batch_size: 32  # every step reads and writes all the files, so large steps are faster
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer:
  lr: 1.0e-5

fsdp_config:
  offload: nvme  # weights and optimizer state stay in files, and only gradients in host memory
  offload_path: runs/offloaded  # a fast local disk; the files go when the job ends

save_folder: runs/nvme
