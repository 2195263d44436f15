#!/bin/bash
# Run on several SLURM nodes; near the time limit, save and queue again.
#
#   tune cp slurm job.sbatch
#   sbatch --nodes 2 job.sbatch full_finetune_distributed --config llama70b_tp2 output_dir=/shared/runs/first
#
# The arguments go to `tune run`. Submit it from the environment that has tune. Every node must see output_dir.

#SBATCH --job-name=tune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds of warning before the limit: leave time for one step and one save.
#SBATCH --signal=USR1@900

set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=${TUNE_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# A static rendezvous makes the first node rank 0, the only one that reads the model and the data.
# The task number is known only inside srun, and the arguments must reach tune as they were typed.
# The warning is ignored until tune can handle it: a process that it killed would look like one that had saved.
# shellcheck disable=SC2016
srun bash -c 'trap "" USR1; exec tune run --node_rank "$SLURM_NODEID" "$@"' tune \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc_per_node "${TUNE_NPROC_PER_NODE:-gpu}" \
    --rdzv_endpoint "$first_node:$port" \
    --rdzv_id "$SLURM_JOB_ID" \
    "$@"
status=$?

# Stopped by the warning, or by max_time. The same command continues from the checkpoint.
# A launch that had not trained a step exits with 1 instead, so it is not queued again without end.
if [ "$status" -eq $((128 + $(kill -l USR1))) ] || [ "$status" -eq $((128 + $(kill -l ALRM))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
