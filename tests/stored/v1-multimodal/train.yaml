# run/ is this job after step 2, and unbroken.jsonl its metrics without a stop. The weights and the rows are random.
model: {pretrained_model_name_or_path: model}
train_loader: {dataset: {path: rows.jsonl}}
global_train_batch_size: 4
max_duration: 6ba
optimizer: {name: sgd, lr: 0.05}
save_folder: run
