# run/ is this job after step 2 on two ranks, and unbroken.jsonl its metrics without a stop. The weights and the rows
# are random. Its vision tower has adapters.
model:
  pretrained_model_name_or_path: model
  peft_config: {peft_type: LORA, r: 2, target_modules: all-linear}
train_loader: {dataset: {path: rows.jsonl}}
global_train_batch_size: 4
max_duration: 4ba
optimizer: {lr: 0.01}
save_folder: run
