#!/bin/sh
# Retrain, pass or fail the gate, promote, and roll back. docs/ci.md has this as a CI workflow.
#   pipeline.sh [OLD NEW HOLDOUT TARGET]     NEW has more rows to learn from than OLD
set -eu
[ $# -gt 0 ] || python "$(dirname "$0")/make_data.py" january.csv february.csv holdout.csv
old=${1:-january.csv} new=${2:-february.csv} holdout=${3:-holdout.csv} target=${4:-churn}

get_served_model() {
    kernmill aliases get pipeline --json | python -c 'import json, sys; print(json.load(sys.stdin)["model"])'
}

# The model that serves initially.
kernmill train "$old" --target "$target" --holdout "$holdout" --kernel linear --alias pipeline
initial_model=$(get_served_model)

# The alias moves if the new model is shown to be better on the held-out rows.
kernmill train "$new" --target "$target" --promote pipeline --holdout "$holdout" \
    --tag commit=1f3a9c2 --summary summary.md
promoted_model=$(get_served_model)

# A worse model is stored but not promoted, and exits with 3.
kernmill train "$old" --target "$target" --promote pipeline --holdout "$holdout" \
    --kernel linear --tag commit=7be2d41 --summary summary.md || [ $? -eq 3 ]

# With both model ids, the rollback is idempotent.
kernmill aliases rollback pipeline --expected "$promoted_model" --expected-target "$initial_model"
kernmill aliases history pipeline
