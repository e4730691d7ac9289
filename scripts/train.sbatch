#!/bin/bash
# sbatch [--nodes N] [--time T] scripts/train.sbatch CONFIG [key=value ...]
# Submit it with llmft on the path. It saves five minutes before the time limit, and queues itself again.
#SBATCH --job-name=llmft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# Ask for GPUs as your cluster wants it, such as with --gpus-per-node=8. Each gets a rank, unless RANKS_PER_NODE is set.
train=(llmft train -- "$@")

LLMFT_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
export LLMFT_NODES MASTER_ADDR=${LLMFT_NODES%%,*} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}  # such as 8, or h100:8
export LOCAL_WORLD_SIZE=${RANKS_PER_NODE:-${gpus##*:}}
export WORLD_SIZE=$((SLURM_JOB_NUM_NODES * LOCAL_WORLD_SIZE))

# This script must outlast a SIGTERM, or Slurm would end the ranks in the middle of their save.
trap : TERM
# --wait: a node that has ended gives the others a minute to follow.
srun --cpu-bind=none --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' llmft "${train[@]}"
status=$?

# 143: stopped by a signal, after saving. A job that was cancelled is no longer RUNNING.
if [ "$status" = 143 ] && [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
