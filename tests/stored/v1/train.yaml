# run/ is this job after step 2 on two ranks, and unbroken.jsonl its metrics without a stop. The rows are random.
model: {pretrained_model_name_or_path: model, pretrained: false}
train_loader: {dataset: {path: rows.jsonl}}
global_train_batch_size: 4
max_duration: 6ba
optimizer: {name: adamw_8bit, lr: 0.01}
save_folder: run
