#!/bin/sh
# A rare event on dated rows: from a raw file to a gated endpoint and a drift check.
#   fraud.sh [HISTORY HOLDOUT RECENT]     in order of date; RECENT needs no labels
set -eu
[ $# -gt 0 ] || python "$(dirname "$0")/make_data.py" payments.csv june.csv july.csv
history=${1:-payments.csv} holdout=${2:-june.csv} recent=${3:-july.csv}

# Every fold validates on later payments. A missed fraud costs as much as five false alarms, and the
# threshold that minimizes that cost is stored in the model. The alias moves only if the model
# reaches the minimum average precision on the holdout; otherwise the script exits with 3.
kernmill train "$history" --target outcome --id payment --positive-class fraud \
    --time date --ignore date --threshold costs=1,5 \
    --promote fraud --holdout "$holdout" --metric average_precision --min-value 0.3

# The endpoint is POST /v1/models/fraud/predict.
kernmill predict fraud "$recent" --keep payment --output decisions.csv

# With labels: the metrics beside those at training.
kernmill evaluate fraud "$holdout" --max-drift 0.2 --fail-if-worse

# Before labels arrive: drift by column. Exit code 4 means that a distance is above the limit.
kernmill evaluate fraud "$recent" --max-drift 0.2 || [ $? -eq 4 ]
