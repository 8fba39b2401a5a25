#!/usr/bin/env bash
# The CIFAR-FS table: benchmarks/cifar_fs.sh DATA OUT JOBS [flags for every row]
set -euo pipefail
data=$1 out=$2 jobs=$3
shift 3
rows() {
  for shots in 1 5; do
    echo "--method=caml --eval_tasks=2000 --shots=$shots --workdir=$out/${shots}shot-caml"
    echo "--method=caml --notransductive --shots=$shots --workdir=$out/${shots}shot-caml-inductive"
    for method in maml control prototypes; do
      echo "--method=$method --shots=$shots --workdir=$out/${shots}shot-$method"
    done
  done
  for method in gap caml_gap; do
    echo "--method=$method --gap_rate=3e-3 --workdir=$out/1shot-$method"
  done
}
rows | xargs -L1 -P"$jobs" camml-classify --preset=cifar_fs --data="$data" \
  --pretrain_dir="$out/pretraining" "$@"
camml-report --tasks=0 --out="$out" "$out"/?shot-*
