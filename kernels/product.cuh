// The tiles of `product.cu`, and the ring of buffers through which their factors pass.
//
// A result has PARTS runs of columns, of which a tile takes the same columns. So one tile holds both
// the gate and the value that a gated MLP multiplies.

constexpr int TILE_ROWS = 128, SUMS = TILE_COLUMNS / 2;
// A stage holds 128 bytes of each row's depth, which four instructions multiply.
constexpr u32 A_BYTES = TILE_ROWS * 128, B_BYTES = TILE_COLUMNS * 128;
constexpr u32 STAGE_BYTES = A_BYTES + B_BYTES;
constexpr u32 BARRIERS = SHARED_BYTES - 16 * STAGES;
// The warps that multiply, and the thread after them, which fetches.
constexpr int WARPS = 8, FETCHER = 32 * WARPS;

constexpr int PAIRS_DOWN = (ROWS + 2 * TILE_ROWS - 1) / (2 * TILE_ROWS);
constexpr int TILES_ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int HALF_COLUMNS = TILE_COLUMNS / 2;

struct Maps {
    TensorMap out;
    struct {
        TensorMap a, b;
    } terms[TERM_COUNT];
};

// The corner of a tile. Clusters go down bands of pairs, so that those at work at one time cover
// about a square, whose operands stay in the L2 cache.
struct Tile {
    int top, left;

    INLINE explicit Tile(int pair) {
        const int first = pair / (BAND * TILES_ACROSS) * BAND, within = pair % (BAND * TILES_ACROSS);
        const int height = min(int(BAND), PAIRS_DOWN - first);
        top = ((first + within % height) * 2 + blockIdx.x % 2) * TILE_ROWS;
        left = within / height * (TILE_COLUMNS / PARTS);
    }

    // The result's column at which the tile's first or second half starts.
    INLINE int start_of(int half) const { return left + half * int(PARTS == 2 ? COLUMNS / 2 : HALF_COLUMNS); }
};

#define EACH_PAIR                                                                            \
    _Pragma("unroll 1") for (int pair = blockIdx.x / 2; pair < PAIRS_DOWN * TILES_ACROSS;    \
                             pair += gridDim.x / 2)

// A position in the ring of stages.
struct Ring {
    u32 shared, stage = 0, lap = 0;

    INLINE u32 a() const { return shared + stage * STAGE_BYTES; }
    INLINE u32 b() const { return a() + A_BYTES; }
    INLINE Barrier filled() const { return {shared + BARRIERS + 16 * stage}; }
    INLINE Barrier emptied() const { return {shared + BARRIERS + 16 * stage + 8}; }

    INLINE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

// One of the products that are added: its first column in the result, its columns and its depth.
template <int FIRST, int WIDTH, int DEPTH, bool IS_FP8, bool B_RUNS_ALONG_DEPTH> struct Term {
    static constexpr int STAGE_DEPTH = IS_FP8 ? 128 : 64;
    static constexpr int STAGE_COUNT = (DEPTH + STAGE_DEPTH - 1) / STAGE_DEPTH;
    static constexpr int INSTRUCTIONS = STAGE_COUNT > 1 ? 4 : (4 * DEPTH - 1) / STAGE_DEPTH + 1;

    static INLINE bool reaches(Tile tile) {
        const auto meets = [](int start) { return FIRST < start + HALF_COLUMNS && start < FIRST + WIDTH; };
        return WIDTH == COLUMNS || meets(tile.start_of(0)) || meets(tile.start_of(1));
    }

    static INLINE void fetch(const TensorMap& a, const TensorMap& b, Tile tile, Ring& ring) {
        const int rank = blockIdx.x % 2, left = tile.start_of(rank) - FIRST;
        _Pragma("unroll 1") for (int depth = 0; depth < DEPTH; depth += STAGE_DEPTH) {
            ring.emptied().wait(ring.lap ^ 1);
            ring.filled().arrive_expecting(STAGE_BYTES);
            fetch_box(a, depth, tile.top, ring.a(), ring.filled());
            const u32 half = ring.b() + rank * (B_BYTES / 2);
            if constexpr (B_RUNS_ALONG_DEPTH) {
                fetch_box_for_pair(b, depth, left, half, ring.filled());
            } else {
                static_assert(B_RUNS_ALONG_DEPTH || TILE_COLUMNS % 128 == 0, "boxes are 64 wide");
                UNROLL for (int x = 0; x < HALF_COLUMNS; x += 64) {
                    fetch_box_for_pair(b, left + x, depth, half + x * 128, ring.filled());
                }
            }
            ring.advance();
        }
    }

    // Adds the term to `sums`, which hold nothing yet unless it `adds`.
    static INLINE void multiply(float (&sums)[SUMS], bool adds, Ring& ring) {
        Barrier previous = {};
        const auto release = [&] {
            if (threadIdx.x % 32 < 2) previous.arrive_in(threadIdx.x % 32);
        };
        const u32 own_rows = __shfl_sync(~0u, threadIdx.x / 128, 0) * (A_BYTES / 2);
        _Pragma("unroll 1") for (int stage = 0; stage < STAGE_COUNT; ++stage) {
            ring.filled().wait(ring.lap);
            begin_products();
            UNROLL for (int i = 0; i < INSTRUCTIONS; ++i) {
                const u64 a = operand_at(ring.a() + own_rows) + i * 32 / 16;
                const u64 b = operand_at(ring.b()) + i * (B_RUNS_ALONG_DEPTH ? 32 : 16 * 128) / 16;
                instruction(sums, a, b, adds || stage > 0 || i > 0);
            }
            end_products();
            wait_for_products<1>();
            if (stage > 0) release();
            previous = ring.emptied();
            ring.advance();
        }
        wait_for_products<0>();
        pin(sums);
        release();
    }

    static INLINE void instruction(float (&sums)[SUMS], u64 a, u64 b, u32 adds) {
#define WGMMA(TYPES, TRANSPOSES)                                                             \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %2, 0;"                               \
                 "wgmma.mma_async.sync.aligned." SHAPE TYPES " {" SUM_NUMBERS "},"           \
                 " %0, %1, adds, 1, 1" TRANSPOSES "; }"                                      \
                 : "+l"(a), "+l"(b), "+r"(adds), SUM_OPERANDS)
        if constexpr (IS_FP8) WGMMA("k32.f32.e4m3.e4m3", "");
        else if constexpr (B_RUNS_ALONG_DEPTH) WGMMA("k16.f32." NARROW "." NARROW, ", 0, 0");
        else WGMMA("k16.f32." NARROW "." NARROW, ", 0, 1");
    }
};

template <class... Terms, class Visit> INLINE void each_term(Tile tile, Visit visit) {
    int index = 0;
    ((Terms::reaches(tile) ? visit(Terms(), index) : void(), ++index), ...);
}

// Rounds a warp's sums for 16 rows and 16 columns. Each lane gives the address of half a row.
INLINE void store_sums(u32 address, const float* sums) {
    u32 pairs[4];
    UNROLL for (int w = 0; w < 4; ++w) pairs[w] = Format<T>::template word<8>(sums, w);
    store_matrices(address, pairs);
}
