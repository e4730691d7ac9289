# A LoRA adapter for SmolLM2. The base stays frozen, and checkpoints hold only the adapter.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  peft_config:
    peft_type: LORA
    r: 16  # higher can learn more, and is larger
    lora_alpha: 32
    target_modules: all-linear  # or names, such as [q_proj, v_proj]
    modules_to_save: []  # trained in full, such as [lm_head]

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
  lr: 2.0e-4  # about ten times a full fine-tune's

save_folder: runs/lora
export:
  merge_adapter: true  # false writes the adapter alone, for peft
