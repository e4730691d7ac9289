# GPT-2. Its config turns dropout on, so losses vary a little with the hardware.
model:
  pretrained_model_name_or_path: openai-community/gpt2  # a hub name or a local folder

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

max_duration: 2ep
global_train_batch_size: 8  # examples a step, on any number of ranks
optimizer:
  lr: 1.0e-4
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

# These change speed and memory, never the result.
device_train_microbatch_tokens: auto  # lower uses less memory
fsdp_config:
  sharding_strategy: auto  # FULL_SHARD on several ranks; SHARD_GRAD_OP is faster and holds more
  activation_checkpointing: auto  # true saves most activation memory for about a third more compute

save_folder: runs/gpt2
save_interval: 500ba  # or 1ep, or 15min; the same command resumes from the newest checkpoint
