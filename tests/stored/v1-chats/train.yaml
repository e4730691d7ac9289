# run/ is this job after step 2, when the text that its template puts before a last reply was not yet trained.
# right/ is the same with right.jinja as the template. The rows are generated.
model: {pretrained_model_name_or_path: model, pretrained: false}
train_loader: {dataset: {local: raw}}
global_train_batch_size: 3
max_duration: 4ba
optimizer: {name: sgd, lr: 0.05}
save_folder: run
