# mcli run -f yamls/mcli/llama.yaml
# A full fine-tune on two nodes. Fill in the names in capitals, and keep HF_TOKEN and the AWS keys as MCLI secrets.
name: llama
image: mosaicml/pytorch:latest  # any with Python 3.11 or 3.12
compute:
  gpus: 16
  cluster: CLUSTER
scheduling:
  max_retries: 2  # each resumes from the newest checkpoint
  retry_on_system_failure: true  # a node's failure too
integrations:
  - integration_type: git_repo
    git_repo: OWNER/llmft  # your copy of this repository
command: cd llmft && pip install . && exec llmft train /mnt/config/parameters.yaml

# An llmft config, which the platform writes to the file above.
parameters:
  model:
    pretrained_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  train_loader:
    dataset:
      remote: s3://BUCKET/shards  # from `llmft prepare`
  max_duration: 1ep
  global_train_batch_size: 128
  optimizer:
    lr: 1.0e-5
  fsdp_config:
    sharding_strategy: HYBRID_SHARD  # less traffic between nodes than FULL_SHARD, but each node holds a whole copy
  save_folder: s3://BUCKET/runs/llama  # a run's own disks end with it
  save_interval: 15min
