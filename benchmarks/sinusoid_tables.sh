#!/usr/bin/env bash
# CAML's Table 5, GAP's sinusoid rows and our own recipe: benchmarks/sinusoid_tables.sh OUT JOBS
set -euo pipefail
out=$1 jobs=$2
rows() {
  for shots in 5 10 20; do
    seeds=$([ "$shots" = 5 ] && echo 0 1 2 || echo 0)
    echo "--preset=best --shots=$shots --workdir=$out/${shots}shot-best"
    for seed in $seeds; do
      for method in caml conditioned maml control; do
        echo "--preset=caml_2x40_${shots}shot --method=$method --seed=$seed" \
          "--workdir=$out/${shots}shot-2x40-$method-$seed"
      done
    done
    for method in gap maml control; do
      echo "--preset=gap_${shots}shot --outer_clip=10 --method=$method --workdir=$out/${shots}shot-gap_protocol-$method"
    done
    for method in caml conditioned maml control; do
      echo "--preset=caml_3x80_${shots}shot --method=$method --workdir=$out/${shots}shot-3x80-$method"
    done
  done
}
# A row that diverges has no result, and must not stop the others.
rows | xargs -L1 -P"$jobs" camml-sinusoid || true
camml-report --tasks=0 --out="$out" "$out"/*/results.json
