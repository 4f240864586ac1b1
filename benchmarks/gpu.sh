#!/usr/bin/env bash
# The whole GPU comparison, in order of worth. Each row goes to FOLDER/rows.md as it arrives, so
# whatever has finished is kept when the time runs out. It also runs on a CPU, as a rehearsal.
#
#   benchmarks/gpu.sh [FOLDER] [SECONDS=540]        SEEDS="1 4" SCALE=0.1 make it smaller
set -u
here=$(dirname "$0") out=${1:-.} limit=${2:-540} jobs=$(nproc) seeds=${SEEDS:-1 128 2048}
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
mkdir -p "$out"
exec > >(tee "$out/rows.md") 2>&1
export XLA_PYTHON_CLIENT_PREALLOCATE=false XDG_CACHE_HOME=$runs

in_time() { ((SECONDS < limit)) && timeout $((limit - SECONDS)) "$@"; }

row() { # a label, then jaxrl's arguments. A failure is a row too.
  local began=$SECONDS said status
  said=$(in_time python -m jaxrl "${@:2}" --quiet 2>&1)
  status=$?
  echo "| $1 | $status | $((SECONDS - began)) | $(tail -n 2 <<<"$said" | tr '\n|' '; ') |"
}

timed() { # a name, then the arguments of peers.py
  printf '\n## %s\n\n' "$1"
  in_time python "$here/peers.py" "${@:2}" --jobs "$jobs" --scale "${SCALE:-1}" \
    --json "$out/$1.json" >"$out/$1.md"
}

printf '## Commands, %s at once\n\n| job | status | seconds | result |\n|---|---|---|---|\n' "$jobs"
{
  row "main job" train dqn --env CartPole-v1 --seeds 32 --out "$runs/main"
  row "its resume" resume "$runs/main" --steps 60000
} &
for job in {dqn,rainbow,dyna,ppo,a2c,pqn,q-actor-critic,reinforce,cem}:CartPole-v1 \
  {sac,td3}:Pendulum-v1 {q-learning,sarsa,dyna-q}:DynaMaze-textbook prediction:RandomWalk-textbook; do
  while (($(jobs -rp | wc -l) >= jobs)); do sleep 0.2; done
  row "$job" train "${job%:*}" --env "${job#*:}" --seeds 2 --steps 4000 &
done
wait $(jobs -p)

timed untuned cartpole ppo --only untuned --seeds $seeds
timed untuned-minatar minatar --only untuned --seeds $seeds
timed variants cartpole minatar --variants --seeds "$(cut -d " " -f 2 <<<"$seeds")"
timed peers --only rejax jaxnasium evosax plain_jax
exit 0
