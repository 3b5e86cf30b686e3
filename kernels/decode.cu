// A quantised weight's values. Defined by Quantization::decode_block.
//
//   codes   [COUNT * BITS]        with 4 bits, indices into CODEBOOK, the first of each two in a
//                                 byte's high half; with 8, signed integers
//   scales  [COUNT * 8 / BLOCK]
//   out     [COUNT * 8]
//
// Launch: a thread for each DEPTH runs of 8 values, which lie THREADS runs apart.
// Cost:   memory-bound, mostly by writing `out`.
KERNEL(THREADS) decode(const unsigned char* codes, const float* scales, T* out) {
    AWAIT_INPUTS
    // Neighbouring threads read different entries, which constant memory would serve one by one.
    __shared__ float codebook[16];
    if (BITS == 4) {
        if (threadIdx.x < 16) codebook[threadIdx.x] = CODEBOOK[threadIdx.x];
        __syncthreads();  // The codebook is whole.
    }
    const u64 first = u64(blockIdx.x) * (THREADS * DEPTH) + threadIdx.x;
    Pack<i8, BITS> bytes[DEPTH];
    float scale[DEPTH];
    UNROLL for (int k = 0; k < DEPTH; ++k) {
        if (const u64 run = first + k * THREADS; run < COUNT) {
            bytes[k].load<true>((const i8*)codes + run * BITS);
            scale[k] = load<true>(scales + run * 8 / BLOCK);
        }
    }
    UNROLL for (int k = 0; k < DEPTH; ++k) {
        if (const u64 run = first + k * THREADS; run < COUNT) {
            float values[8];
            UNROLL for (int i = 0; i < 8; ++i) {
                const u32 nibble = bytes[k].words[0] >> (i ^ 1) * 4 & 15;
                values[i] = (BITS == 4 ? codebook[nibble] : bytes[k][i % BITS]) * scale[k];
            }
            store<false, 8>(out + run * 8, values);
        }
    }
}
