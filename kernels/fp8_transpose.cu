// A matrix's transpose in FP8, each row first multiplied by its factor. Defined by Op::Fp8Transpose.
//
//   matrix   [ROWS, COLUMNS]         COLUMNS is a multiple of SIDE
//   factors  [ROWS], FACTOR_STRIDE apart; not read unless HAS_FACTORS
//   out      [COLUMNS, PADDED_ROWS]  zeros follow each row's values
//
// Launch: a block for each tile of 16 × 16 squares, and a thread for each square, which it turns
//         over in its registers.
// Cost:   memory-bound. A warp covers 4 squares across and 8 down, so both its loads and its stores
//         use whole sectors.
constexpr u64 TILES_ACROSS = (COLUMNS + 16 * SIDE - 1) / (16 * SIDE);

KERNEL(256) fp8_transpose(const T* matrix, const float* factors, Out* out) {
    AWAIT_INPUTS
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u64 left = (blockIdx.x % TILES_ACROSS * 16 + warp % 4 * 4 + lane % 4) * SIDE;
    const u64 top = (blockIdx.x / TILES_ACROSS * 16 + warp / 4 * 8 + lane / 4) * SIDE;
    if (left >= COLUMNS || top >= PADDED_ROWS) return;

    Pack<T, SIDE> rows[SIDE] = {};
    float factor[SIDE] = {};
    UNROLL for (int i = 0; i < SIDE; ++i) {
        if (const u64 row = top + i; ROWS == PADDED_ROWS || row < ROWS) {
            rows[i].load<true>(matrix + row * COLUMNS + left);
            factor[i] = HAS_FACTORS ? load<true>(factors + row * FACTOR_STRIDE) : 1;
        }
    }
    UNROLL for (int j = 0; j < SIDE; ++j) {
        float column[SIDE];
        UNROLL for (int i = 0; i < SIDE; ++i) column[i] = rows[i][j] * factor[i];
        store<false, SIDE>(out + (left + j) * PADDED_ROWS + top, column);
    }
}
