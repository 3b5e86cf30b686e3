// The seed and offset from which cuDNN draws a dropout mask.
//
//   key, first  [1]  pointers, because they change between replays of one CUDA graph
//   out         [3]  the seed, and 16 bytes on the offset
//
// Each head of each sequence takes 32 offsets, and a row has HEADS of those, so its masks do not
// depend on which micro-batch it is in. Nearby offsets overlap, so all else is in the seed.
//
// Launch: one thread.
KERNEL(1) attention_seed(const u64* key, const u64* first, u64* out) {
    AWAIT_INPUTS
    out[0] = *key;
    out[2] = 32 * HEADS * *first;
}
