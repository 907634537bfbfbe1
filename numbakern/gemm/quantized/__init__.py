"""`y = x @ dequantize(w).T`, for `x` [M, K] and a quantized weight `w` [N, K]: mixed-input GEMMs, such as W4A16.

The tensor-core kernels have three things in common.

- Swap-AB. They compute `y.T`, with the weight as the MMA's A operand, from registers, so that a small M wastes little.
  An accumulator's rows are therefore N, and its columns M.
- The weight is read as it is stored, where Marlin would repack it. A sum does not care about the order of K, so a
  thread takes neighbouring codes of each of its rows, and it is `x` that is permuted to match.
- K goes by in *K tiles* of 128. A scale that holds for a whole K tile is applied to the float32 accumulator
  (`scale_acc`), and no weight is rounded. Any other is applied to each element.
"""
