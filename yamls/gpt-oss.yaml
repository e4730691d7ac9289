# QLoRA for gpt-oss-20b, on its attention and its experts. The published MXFP4 weights are decoded as they load.
model:
  pretrained_model_name_or_path: openai/gpt-oss-20b
  quantization: nf4  # leave it out for plain LoRA, whose base takes 39 GiB
  peft_config: {peft_type: LORA, r: 8, lora_alpha: 16, target_modules: all-linear}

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
  name: adamw_8bit
  lr: 2.0e-4

save_folder: runs/gpt-oss
export:
  merge_adapter: false  # true writes a whole 42 GB model in bf16
