"""Kernel evaluation on the CPU, in Numba-compiled SIMD loops.

`layout` packs a matrix, `planner` turns kernels and weights into an evaluation plan, and `tiles`
executes the plan. `operator` (training) and `scorer` (prediction) are the entry points.

Throughout, a product is out[i] = Σⱼ βⱼ·k(targetᵢ, sourceⱼ): *sources* are the rows that are summed
over, and *targets* are the rows that receive a result. A *cost* is in approximate CPU cycles.
"""
