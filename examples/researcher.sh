#!/bin/sh
# Weigh the six views of the mfeat digits, with nested cross-validation.
#   researcher.sh [FILE]
set -eu
[ $# -gt 0 ] || python "$(dirname "$0")/make_data.py" digits.libsvm

# One Gaussian kernel per view. Scaling, C and the weights are refitted in each outer fold.
# The result compares the model with uniform weights and with the best single view.
kernmill train "${1:-digits.libsvm}" --kernel gaussian --alias researcher \
    --view fou=1..76 --view fac=77..292 --view kar=293..356 \
    --view pix=357..596 --view zer=597..643 --view mor=644..649

# Each view's share of the weight, and its range over the outer folds.
kernmill models kernels researcher

# The held-out predictions, for further analysis, and the spec that reproduces this model.
kernmill models out-of-fold researcher > held-out.csv
kernmill models get researcher --json > model.json
