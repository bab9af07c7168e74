#!/usr/bin/env bash
# Measures a model, warms it up, trains it on two tasks at once, and shows pass@k.
# With grpoflow's environment active, run this script from any folder. The runs go to runs/ in that folder.
set -euo pipefail
example=$(dirname "$0")

python "$example/make_data.py"
grpoflow eval "$example/mixed.yaml" output=runs/base
grpoflow run "$example/warm_up.yaml" output=runs/warm-up
grpoflow run "$example/mixed.yaml" model.name=runs/warm-up/model output=runs/mixed
