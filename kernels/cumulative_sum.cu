// Running totals along each row. Defined by Op::CumulativeSum.
//
//   input, out  [rows, COLUMNS]
//
// Launch: a block a row, which takes THREADS columns at a time. THREADS is a multiple of 32.
KERNEL(THREADS) cumulative_sum(const T* input, Wide<T>* out) {
    AWAIT_INPUTS
    __shared__ Wide<T> warp_totals[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Wide<T> carried = 0;
    for (u64 left = 0; left < COLUMNS; left += THREADS) {
        const u64 column = left + threadIdx.x, i = blockIdx.x * COLUMNS + column;
        Wide<T> total = column < COLUMNS ? load(input + i) : 0;
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            const Wide<T> earlier = __shfl_up_sync(~0u, total, distance);
            if (lane >= distance) total += earlier;
        }
        __syncthreads();  // The last totals have been read.
        if (lane == 31) warp_totals[warp] = total;
        __syncthreads();  // These have been written.
        for (int other = 0; other < THREADS / 32; ++other) {
            if (other == warp) total += carried;
            carried += warp_totals[other];
        }
        if (column < COLUMNS) out[i] = total;
    }
}
