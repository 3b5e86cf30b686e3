// Fills memory with words that read as numbers of size 0.5 to 1, with random signs, both as f32
// and as bf16. Products are timed on these, because a GPU multiplies zeros faster than real data.
//
//   words  [count]
//
// Launch: any.
KERNEL(THREADS) noise(u32* words, u64 count) {
    AWAIT_INPUTS
    for (u64 i = thread_index(); i < count; i += gridDim.x * THREADS) {
        const u64 mixed = i * 0x9e3779b97f4a7c15ull;
        const u32 bits = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull >> 32;
        words[i] = (bits & 0x807f807f) | 0x3f003f00;
    }
}
