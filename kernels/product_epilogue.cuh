// Hands each tile of a product to warps of their own, which run its epilogue while the next tile is
// multiplied. The epilogue is a generated kernel, which reads the rounded tile in shared memory.

struct Output {
    static constexpr int THREADS = FETCHER + 32 + epilogue::THREADS;
    static constexpr u32 BYTES = TILE_ROWS * PITCH * sizeof(T);
    char* memory;
    u32 lap = 0;

    INLINE Barrier filled() const { return {shared_address(memory) + BYTES}; }
    INLINE Barrier emptied() const { return {shared_address(memory) + BYTES + 8}; }

    INLINE void initialise() const {
        filled().initialise(WARPS);
        emptied().initialise(epilogue::THREADS / 32);
    }

    INLINE void write(const float (&sums)[SUMS], const TensorMap&, Tile) {
        const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
        emptied().wait(lap ^ 1);
        UNROLL for (int i = 0; i < SUMS / 8; ++i) {
            const u32 element = row * PITCH + 16 * i + lane / 16 * 8;
            store_sums(shared_address(memory) + element * sizeof(T), sums + 8 * i);
        }
        signal(filled());
    }

    static INLINE void finish() {}

    template <class... Arguments> INLINE void run_epilogue(Arguments... arguments) {
        EACH_PAIR {
            const Tile tile(pair);
            // The epilogue finds an element by its place in the whole grid.
            T* const staged = (T*)memory - (i64(tile.top) * PITCH + tile.left);
            const epilogue::Block block = {tile.top / TILE_ROWS, tile.left};
            epilogue::prefetch(block, staged, arguments...);
            filled().wait(lap);
            if (tile.top < ROWS) epilogue::run(block, staged, arguments...);
            signal(emptied());
        }
    }

    INLINE void signal(Barrier barrier) {
        __syncwarp();  // The warp is done with the tile.
        if (threadIdx.x % 32 == 0) barrier.arrive();
        lap ^= 1;
    }
};
