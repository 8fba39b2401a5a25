#!/usr/bin/env bash
# Gives curved hidden layers more leverage, beside the conditioned control, on validation tasks:
# benchmarks/curvature_study.sh sinusoid|complete|classify OUT [flags for every row]
set -euo pipefail
kind=$1 out=$2
shift 2
case $kind in
sinusoid)
  common="--seeds=0,1,2 --val_tasks=1000"
  rows="--method=conditioned
    --method=caml
    --feature_scale=0.6
    --point_spread=0.6
    --feature_scale=0.6 --point_spread=0.6
    --method=conditioned --gain_spread=1
    --method=conditioned --inner_rate=0.003
    --method=conditioned --outer_rate=0.005
    --factors=20 --method=conditioned
    --factors=20
    --width=8 --factors=4 --method=conditioned
    --width=8 --factors=4" ;;
complete)
  common="--preset=cpu --nosmooth --shots=100 --steps=400 --eval_every=400 --val_tasks=100"
  rows="--method=conditioned
    --method=caml
    --feature_scale=2 --point_spread=0.6
    --method=conditioned --gain_spread=0.5 --inner_rate=0.1
    --factors=32 --method=conditioned
    --factors=32 --feature_scale=1" ;;
classify)
  common="--preset=cifar_fs_wide"
  rows="--method=conditioned
    --method=caml
    --feature_scale=2 --point_spread=0.5
    --method=prototypes
    --method=caml_prototypes" ;;
esac
while read -r row; do
  # shellcheck disable=SC2086
  "camml-$kind" $common --eval_tasks=2 $row --workdir="$out/${row//[ -]/}" "$@"
done <<<"$rows"
find "$out" -name settings.json -not -path "*/pretraining/*" -printf "%h\n" | sort |
  xargs python -m benchmarks.leverage
