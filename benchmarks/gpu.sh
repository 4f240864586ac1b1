#!/usr/bin/env bash
# The whole GPU comparison: the tuning leads, then every peer. It stops within 8 minutes, and keeps
# the rows that it has finished. Usage: benchmarks/gpu.sh [FOLDER]
set -u
here=$(dirname "$0") out=${1:-.}
timeout 75 python "$here/gpu_leads.py" cartpole --seeds 1 2048 | tee "$out/leads-cartpole.md"
timeout 60 python "$here/gpu_leads.py" minatar --seeds 128 | tee "$out/leads-minatar.md"
timeout 340 python "$here/peers.py" --jobs "$(nproc)" --json "$out/peers.json" | tee "$out/peers.md"
