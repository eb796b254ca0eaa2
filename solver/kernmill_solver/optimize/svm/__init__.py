"""SVM solvers at fixed kernel weights. They use only `KernelOperator` and `Backend`."""
