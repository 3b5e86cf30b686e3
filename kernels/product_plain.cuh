// Writes each tile of a product straight to its result. Each warp's 16 rows pass through two boxes of
// 64 columns, in turn.

struct Output {
    static constexpr int THREADS = FETCHER + 32;
    static constexpr u32 BOX_BYTES = 16 * 128, BYTES = 2 * WARPS * BOX_BYTES;
    char* memory;

    static INLINE void initialise() {}

    INLINE void write(const float (&sums)[SUMS], const TensorMap& out, Tile tile) const {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        UNROLL for (int box = 0; box < int(TILE_COLUMNS / 64); ++box) {
            const u32 start = shared_address(memory) + (2 * warp + box % 2) * BOX_BYTES;
            wait_for_stores<1>();
            __syncwarp();  // The store before last has read this box.
            UNROLL for (int i = 0; i < 4; ++i) {
                const u32 swizzled = (2 * i + lane / 16) ^ lane % 8;
                store_sums(start + lane % 16 * 128 + swizzled * 16, sums + 32 * box + 8 * i);
            }
            publish_to_tma();
            __syncwarp();  // The box is whole.
            if (lane == 0) store_box(out, tile.left + 64 * box, tile.top + 16 * warp, start);
        }
    }

    static INLINE void finish() { wait_for_stores<0>(); }
    static INLINE void run_epilogue(float*) {}
};
