# ../shards-v3 was prepared from this. The rows are generated.
model: {pretrained_model_name_or_path: model, pretrained: false}
objective: {name: reward}
train_loader: {dataset: {path: pairs.jsonl}}
global_train_batch_size: 3
optimizer: {name: sgd, lr: 0.05}
save_folder: rewards
