#!/usr/bin/env bash
#SBATCH --job-name=rankherd
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --propagate=NONE
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
#
# Runs one job on a cluster that lasts as long as the allocation. From a folder that all nodes see:
#
#   sbatch --nodes=4 --gpus-per-node=8 deploy/slurm.sbatch job.yaml policy.parallel.dp=32
#
# The arguments are those of `rankherd submit`, and so is the exit status. RANKHERD is the launcher
# of a checkout that has been built (default: ./rankherd), and RANKHERD_AGENT_FLAGS go to each agent.
#
# Ten minutes before Slurm's time limit the job saves, is requeued, and then resumes. Pass --out, or
# it resumes the last folder of its name under runs/.
#
# With --no-kill, the allocation outlives a lost node, so that the job can recover.
# --propagate=NONE keeps the login node's limit on locked memory, which would break InfiniBand, off
# the nodes.
set -euo pipefail
rankherd=${RANKHERD:-$PWD/rankherd}
read -ra agent_flags <<<"${RANKHERD_AGENT_FLAGS:-}"

# The logs and the certificate are for all nodes. The key and the database stay on this one.
shared=$PWD/rankherd-$SLURM_JOB_ID
private=$(mktemp -d)
mkdir -p "$shared"
# shellcheck disable=SC2329 # The trap calls it.
stop() {
  # A signal to srun itself would kill the agents outright.
  if [ -n "${agents:-}" ]; then scancel --quiet --signal=TERM "$SLURM_JOB_ID.0" || kill "$agents" || true; fi
  if [ -n "${controller:-}" ]; then kill "$controller" || true; fi
  rm -rf "$private"
  for _ in {1..50}; do
    kill -0 "${agents:-}" 2>/dev/null || break
    sleep 0.1
  done
}
trap stop EXIT

# The address by which Slurm itself reaches this node.
head=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
if [[ $head =~ ^[0-9.]+$ ]]; then name=IP:$head; else name=DNS:$head; fi
RANKHERD_TOKEN=$(openssl rand -hex 32)
export RANKHERD_TOKEN RANKHERD_TLS_CA=$shared/head.pem
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=rankherd \
  -addext "subjectAltName=$name" -out "$RANKHERD_TLS_CA" -keyout "$private/head.key" 2>"$shared/openssl.log"

"$rankherd" controller --listen 0.0.0.0:0 --dashboard 0.0.0.0:0 --state "$private" \
  --tls-cert "$RANKHERD_TLS_CA" --tls-key "$private/head.key" 2>"$shared/controller.log" &
controller=$!
until [ -s "$private/address" ]; do
  kill -0 "$controller" 2>/dev/null || {
    cat "$shared/controller.log" >&2
    exit 1
  }
  sleep 0.1
done
RANKHERD_CONTROLLER=$head:$(sed 's/.*://' "$private/address")
export RANKHERD_CONTROLLER

# Sourcing this lets other commands reach the cluster. It holds the token.
(
  umask 077
  declare -p RANKHERD_CONTROLLER RANKHERD_TLS_CA RANKHERD_TOKEN >"$shared/env"
)
echo "for status, logs or a link to the dashboard: . $shared/env"

srun --no-kill --kill-on-bad-exit=0 --propagate=NONE --ntasks-per-node=1 \
  --cpus-per-task="$SLURM_CPUS_ON_NODE" --output="$shared/agent-%N.log" \
  "$rankherd" agent --logs "$shared/logs" "${agent_flags[@]}" &
agents=$!

# After a requeue it goes on from its newest checkpoint, wherever it first began.
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then
  kept=()
  while [ $# -gt 0 ]; do
    case $1 in
      --resume-from) shift ;;
      --resume | --resume-from=*) ;;
      *) kept+=("$1") ;;
    esac
    shift
  done
  set -- "${kept[@]}" --resume
fi
"$rankherd" submit --wait "$@" &
submit=$!
trap 'kill -USR1 "$submit" || true' USR1
# After scancel it must stay cancelled, and after preemption Slurm requeues it.
trap 'ended_by_slurm=1; kill -USR1 "$submit" || true' TERM
while :; do
  status=0
  wait "$submit" || status=$?
  # A trap interrupts the wait.
  [ "$status" = $((128 + $(kill -l USR1))) ] || [ "$status" = $((128 + $(kill -l TERM))) ] || break
  kill -0 "$submit" 2>/dev/null || break
done
# A requeue sends SIGTERM, which must not cut the cleaning up short.
trap '' USR1 TERM
if [ "$status" = 75 ] && [ -z "${ended_by_slurm:-}" ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
