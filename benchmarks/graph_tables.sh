#!/usr/bin/env bash
# One graph's table, over three class splits: benchmarks/graph_tables.sh DATA WAYS OUT JOBS [flags]
set -euo pipefail
data=$1 ways=$2 out=$3 jobs=$4
shift 4
for method in caml conditioned; do
  for shots in 1 5; do
    for split in 0 1 2; do
      echo "--method=$method --shots=$shots --split_seed=$split --workdir=$out/${shots}shot-split$split-$method"
    done
  done
done | xargs -L1 -P"$jobs" camml-graph --data="$data" --ways="$ways" "$@"
camml-report --tasks=0 --out="$out" "$out"/?shot-*
