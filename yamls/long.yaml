# Qwen3-8B with LoRA on examples of up to 131,072 tokens.
model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B
  config_overrides:  # the model's own limit is lower; the export keeps these
    max_position_embeddings: 131072
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
  peft_config: {peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}
max_seq_len: 131072

train_loader:
  dataset:
    path: llmft/starter/data/train.jsonl  # generated cafe orders; put your own file here
eval_loader:
  dataset:
    path: llmft/starter/data/eval.jsonl
eval_first: true

global_train_batch_size: 8
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer:
  lr: 2.0e-4

parallelism:
  context: 1  # so many GPUs share each example; the result is the same

save_folder: runs/long
