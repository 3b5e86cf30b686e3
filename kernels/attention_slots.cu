// Where each packed document lies, in the form that cuDNN reads.
//
//   positions  [ROWS, LENGTH]  0 at each document's start
//   tables     out: for each of STRIDES, TABLE offsets in elements: where each slot starts, and
//              then where the last ends. After them [TABLE] 32-bit lengths, and as many to work in.
//
// Row r has the SLOTS slots from r * SLOTS on, so that its dropout masks do not depend on the rows
// before it. Unused ones are empty. cuDNN never writes a token that is in no slot, so whatever the
// positions hold, the first slot starts the row and the last takes any documents too many.
//
// Launch: a block a row, which takes THREADS tokens at a time. THREADS is a multiple of 32.
KERNEL(THREADS) attention_slots(const i64* positions, i64* tables) {
    AWAIT_INPUTS
    const i64 strides[] = {STRIDES};
    constexpr int TABLES = sizeof(strides) / sizeof(i64);
    const u64 row = blockIdx.x;
    int* const lengths = (int*)(tables + TABLES * TABLE) + row * SLOTS;
    int* const starts = lengths + TABLE;

    __shared__ int warp_counts[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int documents = 0;
    for (u64 left = 0; left < LENGTH; left += THREADS) {
        const u64 token = left + threadIdx.x;
        const bool opens = token == 0 || (token < LENGTH && positions[row * LENGTH + token] == 0);
        const u32 openers = __ballot_sync(~0u, opens);
        __syncthreads();  // The last counts have been read.
        if (lane == 0) warp_counts[warp] = __popc(openers);
        __syncthreads();  // These have been written.
        int slot = __popc(openers & ((1u << lane) - 1));
        for (int other = 0; other < THREADS / 32; ++other) {
            if (other == warp) slot += documents;
            documents += warp_counts[other];
        }
        if (opens && slot < SLOTS) starts[slot] = token;
    }
    __syncthreads();  // All starts have been written.

    const auto start = [&](int slot) { return slot < documents && slot < SLOTS ? starts[slot] : LENGTH; };
    for (int slot = threadIdx.x; slot < SLOTS + (row + 1 == ROWS); slot += THREADS) {
        if (slot < SLOTS) lengths[slot] = start(slot + 1) - start(slot);
        UNROLL for (int table = 0; table < TABLES; ++table) {
            tables[table * TABLE + row * SLOTS + slot] = (row * LENGTH + start(slot)) * strides[table];
        }
    }
}
