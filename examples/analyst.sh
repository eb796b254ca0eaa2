#!/bin/sh
# From a messy CSV to an endpoint that explains its predictions.
#   analyst.sh [FILE TARGET]
set -eu
[ $# -gt 0 ] || python "$(dirname "$0")/make_data.py" kunden.csv
file=${1:-kunden.csv} target=${2:-gekündigt}

# See how each column is read. The warnings say what was dropped or assumed.
kernmill datasets upload "$file"

# The stump kernel gives an additive model, with one exact curve per column.
kernmill train "$file" --target "$target" --kernel stump --alias analyst

kernmill models importance analyst
kernmill models curves analyst --limit 2
# Add --keep COLUMN to copy an id column to the output.
kernmill predict analyst "$file" --output predictions.csv
kernmill explain analyst "$file" --top 3 --output reasons.csv

# An application sends this key to POST /v1/models/analyst/predict, and to /explain.
kernmill keys create analyst-app --role predict
