variables: {}
run_name: run
seed: 17
max_seq_len: 64
max_duration: 4ba
global_train_batch_size: 4
device_train_microbatch_size: auto
device_train_microbatch_tokens: auto
max_device_memory: null
precision: auto
compile: auto
packing: auto
fused_loss: auto
dist_timeout: 600
model:
  name: auto
  pretrained_model_name_or_path: model
  pretrained: true
  config_overrides: {}
  trust_remote_code: false
  allow_unused_weights: false
  peft_config:
    peft_type: LORA
    r: 2
    target_modules: all-linear
  quantization: null
tokenizer:
  name: null
  kwargs: {}
  chat_template: auto
train_loader:
  dataset:
    path: rows.jsonl
    hf_name: null
    hf_kwargs: {}
    split: null
    local: null
    remote: null
    cache_limit: null
    columns: {}
    preprocessing_fn: null
    streams: null
    shuffle: true
    holdout: 0
    target_responses: all
    overlong: truncate
    mlm_probability: null
  drop_last: false
  num_workers: auto
eval_loader: null
eval_interval: 1ep
eval_first: false
samples: null
keep_best: null
early_stopping: null
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
algorithms: {}
callbacks: {}
loggers: {}
fsdp_config:
  sharding_strategy: auto
  activation_checkpointing: auto
  activation_cpu_offload: false
  offload: none
  offload_path: null
  wrap: auto
save_folder: run
save_interval: 500ba
save_num_checkpoints_to_keep: 2
autoresume: true
load_path: null
load_weights_only: false
export:
  dtype: auto
  merge_adapter: true
