// The lengths of a padding mask that hides nothing.
//
//   out  [ROWS]  LENGTH for each row
//
// Launch: a thread a row.
KERNEL(THREADS) attention_lengths(int* out) {
    AWAIT_INPUTS
    u64 row = blockIdx.x * THREADS + threadIdx.x;
    if (row < ROWS) out[row] = LENGTH;
}
