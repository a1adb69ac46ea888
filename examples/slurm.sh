#!/bin/bash
# sbatch examples/slurm.sh [flags of train.py]
# Trains on several nodes. At the time limit or on preemption it saves, and comes back as the same job.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
# Add your site's --partition, --account and --gpus-per-node. --mem=0 is all of a node's memory, which --exclusive
# alone does not grant. Where preemption has no GraceTime, a save has only Slurm's KillWait, by default 30 seconds.

# Seconds that the ranks get to save, from torch 2.13 on. Keep it below the warning time of --signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150
head_node=${HEAD_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}

stopping=
stop() {
    stopping=yes
    # To the steps alone, and as SIGTERM: torchrun passes that on, whereas SIGUSR1 would kill it.
    scancel --signal=TERM "$SLURM_JOB_ID"
}
trap stop USR1
trap : TERM  # preemption and scancel signal the steps themselves; stay alive while they save

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
    train.py --out-dir "runs/slurm_$SLURM_JOB_ID" "$@" &
job=$!

# A trapped signal ends `wait` early.
while wait "$job"; status=$?; kill -0 "$job" 2>/dev/null; do :; done

# Before Slurm 24.05, a job that exits within a preemption's grace time counts as failed, and is not requeued.
if [ "$status" -ne 0 ] && scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
    trap - TERM USR1
    echo "preempted; waiting for Slurm to end and requeue this job"
    sleep infinity
fi

# torchrun exits 1 after a clean stop and after a crash alike, so only the warning decides. Slurm itself requeues
# a preempted job, and a cancelled or crashed one stays ended.
if [ -n "$stopping" ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
