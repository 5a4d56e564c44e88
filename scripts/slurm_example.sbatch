#!/bin/bash
#SBATCH --time=24:00:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --open-mode=append
#SBATCH --requeue
# A batch script to adapt, for sites that need `module load` or a container: sbatch slurm_example.sbatch STORE RUN
# Elsewhere `neurocl submit` writes a fuller one, which also covers several nodes.

store=${1:?give the store} run=${2:?give the folder of the run}
began=$(date +%s)

# Activate the environment here.

# neurocl asks Slurm when the job ends, and pauses in time.
accelerate launch --multi_gpu --num_machines 1 --num_processes 4 --main_process_port 0 \
    -m neurocl train pretrain-resnet18 data.store="$store" run.dir="$run" train.zero=zero2
code=$?

# The launcher's exit code says nothing about a pause, so status.json decides. It may be an earlier job's.
python - "$run/status.json" "$began" <<'END' || exit "$code"
import json, os, sys

status = json.load(open(sys.argv[1]))
out_of_time = status["time"] >= int(sys.argv[2]) and (status["state"], status["reason"]) == ("paused", "time")
goes_on = out_of_time and status["step"] > status["first_step"] and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 99
sys.exit(not goes_on)
END
scontrol requeue "$SLURM_JOB_ID"
